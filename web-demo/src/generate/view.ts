import { proxy } from "comlink";
import { byId, onPick, say } from "../dom";
import { Cancelled, Engine } from "../engine";
import { count, duration, short, size } from "../format";
import { commonTrouble, messageOf, Notice } from "../notice";
import { forget, fromFolder, isKept, type Progress } from "./files";
import { PagePicture, PAGES } from "./pages";
import type { Api, Update } from "./worker";

const NO_DOWNLOAD = {
  title: "The download failed",
  advice:
    "Check your connection and try again; finished files are kept. Or fetch the model yourself, and use its folder.",
};
const BAD_DOWNLOAD = { title: "The download is damaged", advice: "It has been deleted. Try again." };
const BAD_FOLDER = {
  title: "That folder cannot be used",
  advice:
    "Choose a Llama-shaped model's folder, with config.json, model.safetensors, tokenizer.json and tokenizer_config.json.",
};
const NO_ANSWER = {
  title: "The model could not answer",
  advice: "Shorten the prompt if it is long, or load the model again.",
};
const STATES = {
  reading: "Reading the prompt…",
  writing: "Writing…",
  end: "Done.",
  full: "The cache is full, so the answer ends here.",
};

export function startGenerate(): void {
  const [notice, pages] = [new Notice("generate-notice"), new PagePicture()];
  const [bar, send, prompt] = [
    byId<HTMLProgressElement>("load-progress"),
    byId<HTMLButtonElement>("send"),
    byId<HTMLTextAreaElement>("prompt"),
  ];
  let engine: Engine<Api> | undefined;
  /** Loads the same model again. */
  let reload: (() => void) | undefined;
  let [answering, stopping, downloaded] = [false, false, false];

  async function showButtons(loading: boolean): Promise<void> {
    byId("download").hidden = loading || (downloaded && engine !== undefined);
    byId("pick-folder").hidden = loading;
    byId("cancel-load").hidden = bar.hidden = !loading;
    const kept = !loading && (await isKept());
    byId("forget").hidden = !kept;
    say({ download: kept ? "Load SmolLM2" : "Download (271 MB)" });
  }

  function unload(): void {
    engine?.end();
    engine = undefined;
    send.disabled = true;
    byId("download").classList.add("primary");
    say({ "load-status": "", "answer-status": "Load the model first." });
  }

  function lose(error: unknown): void {
    unload();
    void showButtons(false);
    notice.show(NO_ANSWER, error, reload);
  }

  const progress: Progress = (task, done, due) => {
    if (bar.hidden) return;
    if (due >= done) bar.value = done / due;
    else bar.removeAttribute("value");
    say({ "load-status": `${task}: ${size(done)}${due >= done ? ` of ${size(due)}` : ""}` });
  };

  async function load(folder?: File[]): Promise<void> {
    unload();
    notice.clear();
    reload = () => void load(folder);
    downloaded = !folder;
    engine = new Engine(new Worker(new URL("./worker.ts", import.meta.url), { type: "module" }), lose);
    bar.removeAttribute("value");
    say({ "load-status": "Starting…" });
    void showButtons(true);
    byId("cancel-load").focus();
    try {
      const files = folder && fromFolder(folder);
      await engine.call((api) => api.load(files, PAGES, proxy(progress)));
      const name = folder ? folder[0]?.webkitRelativePath.split("/")[0] || "Your model" : "SmolLM2-135M-Instruct";
      say({ "model-name": name, "load-status": "", "answer-status": "Ready." });
      byId("download").classList.remove("primary");
      send.disabled = false;
      prompt.focus();
    } catch (error) {
      unload();
      // A damaged file would otherwise come back from the cache for ever.
      const damaged =
        !folder &&
        !commonTrouble(error) &&
        /\.json|\.safetensors|`model\./.test(messageOf(error)) &&
        !/did not download/.test(messageOf(error));
      if (damaged) await forget();
      if (error instanceof Cancelled) say({ "load-status": "Cancelled." });
      else if (folder) notice.show(BAD_FOLDER, error, commonTrouble(error) && reload);
      else notice.show(damaged ? BAD_DOWNLOAD : NO_DOWNLOAD, error, reload);
    }
    await showButtons(false);
  }

  async function stream(running: Engine<Api>, question: string): Promise<void> {
    const start = performance.now();
    await running.call((api) => api.begin(question));
    say({
      question,
      answer: "",
      rate: "–",
      "rate-note": "\u00a0",
      wait: "–",
      "wait-note": "\u00a0",
      "answer-status": STATES.reading,
    });
    byId("exchange").hidden = false;
    let [update, first]: [Update | undefined, number] = [undefined, 0];
    while (!stopping && update?.state !== "end" && update?.state !== "full") {
      update = await running.call((api) => api.step());
      const { state, text, promptTokens, answerTokens } = update;
      const now = performance.now();
      pages.show(update);
      say({ answer: text, "wait-note": `a prompt of ${count(promptTokens)} tokens` });
      if (byId("answer-status").textContent !== STATES[state]) say({ "answer-status": STATES[state] });
      if (state !== "writing") continue;
      if (answerTokens === 1) say({ wait: duration((first = now) - start) });
      else
        say({
          rate: short(((answerTokens - 1) * 1e3) / (now - first)),
          "rate-note": `over ${count(answerTokens)} tokens`,
        });
    }
    if (stopping) say({ "answer-status": "Stopped." });
  }

  byId("ask").onsubmit = async (event) => {
    event.preventDefault();
    stopping = answering;
    if (answering || !engine) return;
    answering = true;
    notice.clear();
    Object.assign(byId("answer"), { ariaBusy: "true" });
    Object.assign(send, { textContent: "Stop", formNoValidate: true });
    await stream(engine, prompt.value).catch((error: unknown) => {
      if (commonTrouble(error)) return lose(error);
      if (error instanceof Cancelled) return;
      say({ "answer-status": "Stopped." });
      notice.show(NO_ANSWER, error);
    });
    Object.assign(byId("answer"), { ariaBusy: "false" });
    Object.assign(send, { textContent: "Generate", formNoValidate: false });
    answering = false;
  };
  prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!answering) send.click();
  };
  byId("download").onclick = () => load();
  byId("cancel-load").onclick = () => engine?.end();
  byId("forget").onclick = () => forget().then(() => showButtons(false));
  onPick("pick-folder", "folder", load);
  void showButtons(false);
}
