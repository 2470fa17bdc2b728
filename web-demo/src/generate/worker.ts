// The model and its tokenizer.
import { Tokenizer } from "@huggingface/tokenizers";
import { expose } from "comlink";
import { reportLoss } from "../engine";
import { fromHub, type ModelFiles, type Progress } from "./files";
import init, { chatPrompt, Gpu, type Llama } from "./wasm/tilefold_llama";

/** How often progress is worth a message. */
const PROGRESS_MS = 50;

/** Where an answer stands after a step. */
export interface Update {
  state: "reading" | "writing" | "end" | "full";
  text: string;
  promptTokens: number;
  answerTokens: number;
  /** The tokens in the cache, and their pages in order. */
  cached: number;
  table: Int32Array;
}

let model: { llama: Llama; tokenizer: Tokenizer; prompt: (question: string) => string } | undefined;
let answer: number[] = [];
let promptTokens = 0;

async function parse(files: ModelFiles, name: "tokenizer.json" | "tokenizer_config.json"): Promise<object> {
  try {
    return JSON.parse(await files[name].text());
  } catch (cause) {
    throw new Error(`${name} is not JSON`, { cause });
  }
}

async function load(folder: ModelFiles | undefined, pages: number, report: Progress): Promise<void> {
  let last = -Infinity;
  const progress: Progress = (...state) => {
    if (performance.now() - last < PROGRESS_MS) return;
    last = performance.now();
    report(...state);
  };
  await init().catch((error: unknown) => Promise.reject(new Error(`the model's module could not be loaded: ${error}`)));
  const gpu = await Gpu.open();
  reportLoss(gpu.device());
  const files = folder ?? (await fromHub(progress));
  const settings = await parse(files, "tokenizer_config.json");
  const tokenizer = new Tokenizer(await parse(files, "tokenizer.json"), settings);
  const [weights, template] = [files["model.safetensors"], await files["chat_template.jinja"]?.text()];
  let done = 0;
  const llama = await gpu.load(await files["config.json"].text(), pages, weights.size, (start, end) => {
    progress("Moving the weights to the GPU", (done += end - start), weights.size);
    return weights.slice(start, end).arrayBuffer();
  });
  model = { llama, tokenizer, prompt: (question) => chatPrompt(JSON.stringify(settings), template, question) };
}

function loaded(): NonNullable<typeof model> {
  if (!model) throw new Error("no model is loaded");
  return model;
}

function begin(question: string): void {
  const { llama, tokenizer, prompt } = loaded();
  const { ids } = tokenizer.encode(prompt(question), { add_special_tokens: false });
  llama.begin(Uint32Array.from(ids));
  [answer, promptTokens] = [[], ids.length];
}

async function step(): Promise<Update> {
  const { llama, tokenizer } = loaded();
  const outcome = await llama.step();
  if (typeof outcome === "number") answer.push(outcome);
  // A character can take several tokens, and until its last it decodes as U+FFFD.
  const text =
    answer.length > 0
      ? tokenizer
          .decode(answer, { skip_special_tokens: true, clean_up_tokenization_spaces: false })
          .replace(/\ufffd+$/, "")
      : "";
  const state = typeof outcome === "number" ? "writing" : outcome;
  return { state, text, promptTokens, answerTokens: answer.length, cached: llama.cached(), table: llama.blockTable() };
}

const api = { load, begin, step };
export type Api = typeof api;
expose(api);
