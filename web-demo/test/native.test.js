// The model crate's native `generate`, on the tiny model.
import assert from "node:assert/strict";
import { truncateSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { root, run, scratch } from "../../bindings/web/test/browser.js";
import { TinyModel } from "./tiny-model.js";

const generate = (...args) => run(join(root, "target/debug/examples/generate"), args);
// Two whole chunks, and then one of a single token.
const QUESTION = "Is a prompt that crosses chunks and pages read in full, señor?";

for (const saved of [{ dtype: "F32", modern: true }, { dtype: "F16" }]) {
  test(`greedy tokens match float64 with ${saved.dtype} weights`, () => {
    const model = new TinyModel(saved);
    const lines = generate(model.save(scratch("native")), QUESTION, "--ids", "--tokens", "24")
      .trim()
      .split("\n");
    const [prompt, answer] = [TinyModel.prompt(QUESTION), model.answer(QUESTION, 24)];
    assert.ok(prompt.length === 65 && new Set(answer).size > 4);
    assert.deepEqual(lines.map(JSON.parse), [prompt, answer]);
  });
}

test("a model that it would get wrong is refused, with the cause", () => {
  const [model, folder] = [new TinyModel(), scratch("native")];
  for (const [changes, message] of [
    [{ model_type: "gpt2" }, /`model_type` "gpt2"/],
    [{ rope_scaling: { rope_type: "llama3" } }, /`rope_scaling`/],
    [{ attention_bias: true }, /`attention_bias` true/],
    [{ num_attention_heads: 0 }, /needs a `num_attention_heads`/],
    [{ hidden_size: 48 }, /has the shape \[299, 40\], and config.json implies \[299, 48\]/],
    [{ num_hidden_layers: 3 }, /has no `model.layers.2/],
  ]) {
    assert.throws(() => generate(model.save(folder, changes), "Hi"), message);
  }
  truncateSync(join(model.save(folder), "model.safetensors"), 50_000);
  assert.throws(() => generate(folder, "Hi"), /has 50000 bytes, and its header describes/);
});
