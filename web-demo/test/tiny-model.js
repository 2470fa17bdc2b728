// A tiny Llama with random weights, saved as transformers would save it, and its greedy answers in float64.
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";

const [HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, DIM, THETA, EPSILON] = [40, 136, 2, 6, 2, 16, 500, 1e-5];
const TEMPLATE =
  "{% for m in messages %}{{ bos_token }}{{ m['content'] }}{% endfor %}{% if add_generation_prompt %}:{% endif %}";
const range = (length, make = (n) => n) => Array.from({ length }, (_, n) => make(n));

// A token for each byte, in GPT-2's spelling; then markup, which is all that the model can say.
let unprintable = 256;
const BYTES = range(256, (b) => String.fromCharCode(b > 32 && b !== 173 && (b < 127 || b > 160) ? b : unprintable++));
const TOKENS = [...BYTES, "<s>", ...range(42, (n) => `<b>${n}</b>`)];
const START = 256;

/** `tensors` maps names to `{ dtype, shape, data }`. */
export function safetensors(tensors) {
  let end = 0;
  const entry = ([name, { dtype, shape, data }]) => [
    name,
    { dtype, shape, data_offsets: [end, (end += data.byteLength)] },
  ];
  const header = Buffer.from(JSON.stringify(Object.fromEntries(Object.entries(tensors).map(entry))));
  const parts = [BigUint64Array.of(BigInt(header.length)), header, ...Object.values(tensors).map(({ data }) => data)];
  return Buffer.concat(parts.map((part) => new Uint8Array(part.buffer, part.byteOffset, part.byteLength)));
}

/** The weights are multiples of 1/64, which every dtype holds exactly. */
function encode(values, dtype) {
  const bits = new Uint32Array(Float32Array.from(values).buffer);
  const half = (b) => (b << 1 === 0 ? 0 : ((b >>> 16) & 0x8000) | (((b & 0x7fffffff) >>> 13) - (112 << 10)));
  return dtype === "F32" ? bits : Uint16Array.from(bits, dtype === "F16" ? half : (b) => b >>> 16);
}

const dot = (a, b) => a.reduce((sum, value, n) => sum + value * b[n], 0);
const add = (a, b) => a.map((value, n) => value + b[n]);

export class TinyModel {
  #seed = 7;

  /** `modern` saves it in the manner of transformers 5, with an output matrix of its own. */
  constructor({ dtype = "BF16", modern = false } = {}) {
    const matrix = (rows, columns, reach = 24) => range(rows, () => range(columns, () => this.#draw(reach)));
    const gains = () => range(HIDDEN, () => 1 + this.#draw(16));
    const table = () =>
      matrix(TOKENS.length, HIDDEN, 64).map((row, n) => (n > START ? row : row.map((x) => Math.trunc(x * 8) / 64)));
    const weights = { "model.embed_tokens": table(), "model.norm": gains(), ...(modern && { lm_head: table() }) };
    for (const layer of range(LAYERS)) {
      const parts = {
        input_layernorm: gains(),
        post_attention_layernorm: gains(),
        "self_attn.q_proj": matrix(HEADS * DIM, HIDDEN),
        "self_attn.k_proj": matrix(KV_HEADS * DIM, HIDDEN),
        "self_attn.v_proj": matrix(KV_HEADS * DIM, HIDDEN),
        "self_attn.o_proj": matrix(HIDDEN, HEADS * DIM),
        "mlp.gate_proj": matrix(INNER, HIDDEN),
        "mlp.up_proj": matrix(INNER, HIDDEN),
        "mlp.down_proj": matrix(HIDDEN, INNER, 12),
      };
      for (const [name, part] of Object.entries(parts)) weights[`model.layers.${layer}.${name}`] = part;
    }
    Object.assign(this, { dtype, modern, weights });
  }

  #draw(reach) {
    this.#seed = (this.#seed * 48271) % 2147483647;
    return ((this.#seed % (2 * reach + 1)) - reach) / 64;
  }

  static prompt(question) {
    return [START, ...Buffer.from(`${question}:`)];
  }

  static text(ids) {
    return ids.map((id) => TOKENS[id]).join("");
  }

  /** The first `count` tokens of the answer. */
  answer(question, count) {
    const tokens = TinyModel.prompt(question);
    const caches = range(LAYERS, () => []);
    for (let position = 0, end = tokens.length + count - 1; position < end; position++) {
      const logits = this.#forward(tokens[position], position, caches);
      if (position === tokens.length - 1) tokens.push(logits.indexOf(Math.max(...logits)));
    }
    return tokens.slice(-count);
  }

  #forward(token, position, caches) {
    const linear = (name, x) => this.weights[name].map((row) => dot(row, x));
    const norm = (name, x) =>
      x.map((value, n) => (value * this.weights[name][n]) / Math.sqrt(dot(x, x) / HIDDEN + EPSILON));
    const heads = (x) => range(x.length / DIM, (head) => x.slice(head * DIM, (head + 1) * DIM));
    const rotate = (x) =>
      x.map((value, n) => {
        const angle = position * THETA ** ((-2 * (n % (DIM / 2))) / DIM);
        return value * Math.cos(angle) + (n < DIM / 2 ? -x[n + DIM / 2] : x[n - DIM / 2]) * Math.sin(angle);
      });
    let x = this.weights["model.embed_tokens"][token];
    caches.forEach((cache, layer) => {
      const at = `model.layers.${layer}`;
      const [q, k, v] = [..."qkv"].map((part) =>
        heads(linear(`${at}.self_attn.${part}_proj`, norm(`${at}.input_layernorm`, x))),
      );
      cache.push({ k: k.map(rotate), v });
      const attended = q.map(rotate).flatMap((query, head) => {
        const kv = Math.floor(head / (HEADS / KV_HEADS));
        const shares = cache.map(({ k }) => Math.exp(dot(query, k[kv]) / Math.sqrt(DIM)));
        const total = shares.reduce((sum, share) => sum + share);
        return range(DIM, (n) => cache.reduce((sum, { v }, key) => sum + shares[key] * v[kv][n], 0) / total);
      });
      x = add(x, linear(`${at}.self_attn.o_proj`, attended));
      const [gate, up] = ["gate", "up"].map((part) =>
        linear(`${at}.mlp.${part}_proj`, norm(`${at}.post_attention_layernorm`, x)),
      );
      x = add(
        x,
        linear(
          `${at}.mlp.down_proj`,
          gate.map((g, n) => (g / (1 + Math.exp(-g))) * up[n]),
        ),
      );
    });
    return linear(this.modern ? "lm_head" : "model.embed_tokens", norm("model.norm", x));
  }

  /** Writes its files, with `changes` to config.json. */
  save(folder, changes = {}) {
    const { modern, dtype } = this;
    const stored = ([name, values]) => {
      const shape = Array.isArray(values[0]) ? [values.length, values[0].length] : [values.length];
      return [`${name}.weight`, { dtype, shape, data: encode(values.flat(), dtype) }];
    };
    const bytes = { type: "ByteLevel", add_prefix_space: false, trim_offsets: true, use_regex: true };
    const flags = { single_word: false, lstrip: false, rstrip: false, normalized: false, special: true };
    const files = {
      "model.safetensors": safetensors(Object.fromEntries(Object.entries(this.weights).map(stored))),
      "config.json": JSON.stringify({
        model_type: "llama",
        hidden_size: HIDDEN,
        intermediate_size: INNER,
        num_hidden_layers: LAYERS,
        num_attention_heads: HEADS,
        num_key_value_heads: KV_HEADS,
        head_dim: DIM,
        vocab_size: TOKENS.length,
        rms_norm_eps: EPSILON,
        tie_word_embeddings: !modern,
        ...(modern ? { rope_parameters: { rope_type: "default", rope_theta: THETA } } : { rope_theta: THETA }),
        ...changes,
      }),
      "tokenizer.json": JSON.stringify({
        version: "1.0",
        added_tokens: [{ id: START, content: "<s>", ...flags }],
        normalizer: null,
        pre_tokenizer: bytes,
        post_processor: null,
        decoder: bytes,
        model: { type: "BPE", vocab: Object.fromEntries(TOKENS.map((token, id) => [token, id])), merges: [] },
      }),
      "tokenizer_config.json": JSON.stringify({ bos_token: "<s>", ...(!modern && { chat_template: TEMPLATE }) }),
      ...(modern && { "chat_template.jinja": TEMPLATE }),
    };
    mkdirSync(folder, { recursive: true });
    for (const [name, content] of Object.entries(files)) writeFileSync(join(folder, name), content);
    return folder;
  }
}
