import assert from "node:assert/strict";
import { rmSync } from "node:fs";
import { basename, join } from "node:path";
import { test } from "node:test";
import { root, run, scratch } from "../../bindings/web/test/browser.js";
import { loseDevice, shown, visit } from "./site.js";
import { TinyModel } from "./tiny-model.js";

const QUESTION = "<script>alert('a prompt of two chunks')</script> 12 é";

async function ask(page, question) {
  await page.fill("#prompt", question);
  await page.press("#prompt", "Enter");
}

test("Generate", async (t) => {
  const page = await visit(t, "generate");
  const model = new TinyModel();
  // The model's answer ends at a token that it first says late.
  const tokens = model.answer(QUESTION, 24);
  const length = tokens.findLastIndex((token, n) => tokens.indexOf(token) === n);
  const folder = model.save(scratch("<tiny>"), { eos_token_id: [tokens[length]] });
  const requests = [];
  let weights;
  await page.context().route("https://huggingface.co/**", (route) => {
    const name = basename(route.request().url());
    requests.push(name);
    const headers = { "access-control-allow-origin": "*" };
    if (name === "model.safetensors" && weights === "cut off") return route.abort();
    return route.fulfill({ headers, ...((name === "model.safetensors" && weights) || { path: join(folder, name) }) });
  });
  const retry = () => page.getByRole("button", { name: "Try again" }).click();

  await t.test("says why a download failed, and keeps no damaged one", async () => {
    weights = { status: 503 };
    await page.click("#download");
    await shown(page, "#generate-notice", /The download failed.*model\.safetensors.*503/);
    weights = "cut off";
    await retry();
    await shown(page, "#generate-notice", /The download failed.*Failed to fetch/);
    weights = { body: "<html>Sign in to this network</html>" };
    await retry();
    await shown(page, "#generate-notice", /The download is damaged/);
    assert.equal(requests.filter((name) => name === "tokenizer.json").length, 1);
    weights = undefined;
    await retry();
    await shown(page, "#answer-status", /Ready/);
  });

  await t.test("streams the greedy answer as text, and fills pages", async () => {
    await ask(page, QUESTION);
    await shown(page, "#answer-status", /Done/);
    assert.ok(length > 8);
    assert.equal(await page.textContent("#answer"), TinyModel.text(tokens.slice(0, length)));
    assert.equal(await page.textContent("#question"), QUESTION);
    const count = (selector) => page.locator(selector).count();
    assert.deepEqual(
      [await count("#pages .theirs"), await count("#pages .ours")],
      [TinyModel.prompt(QUESTION).length, length],
    );
    assert.ok(parseFloat(await page.textContent("#rate")) > 0);
  });

  await t.test("refuses a prompt that does not fit, and can be stopped", async () => {
    await ask(page, "x".repeat(1100));
    await shown(page, "#generate-notice", /1102 tokens, and the cache holds 1024/);
    await ask(page, "x".repeat(1000));
    await page.getByRole("button", { name: "Stop" }).click();
    await page.getByRole("button", { name: "Generate" }).waitFor();
    assert.equal(await page.textContent("#answer-status"), "Stopped.");
    await ask(page, QUESTION);
    await shown(page, "#answer-status", /Done/);
    assert.equal(await page.textContent("#answer"), TinyModel.text(tokens.slice(0, length)));
  });

  await t.test("after a lost device, loads again from the browser's cache", async () => {
    requests.length = 0;
    await loseDevice(page);
    await shown(page, "#generate-notice", /The GPU device was lost/);
    await retry();
    await shown(page, "#answer-status", /Ready/);
    assert.deepEqual(requests, []);
  });

  await t.test("loads a folder, and names what one lacks", async () => {
    await page.setInputFiles("#folder", folder);
    await shown(page, "#model-name", "<tiny>");
    rmSync(join(folder, "tokenizer.json"));
    await page.setInputFiles("#folder", folder);
    await shown(page, "#generate-notice", /the folder has no tokenizer\.json/);
  });
});

const real = process.env.TILEFOLD_MODEL;
test(
  "a real model says in Chromium what it says natively",
  { skip: !real && "TILEFOLD_MODEL names no folder" },
  async (t) => {
    const question = "Why is the sky blue?";
    const native = run(join(root, "target/debug/examples/generate"), [real, question, "--tokens", "8"]).trimEnd();
    const page = await visit(t, "generate");
    page.setDefaultTimeout(0);
    await page.setInputFiles("#folder", real);
    await shown(page, "#answer-status", /Ready/);
    await ask(page, question);
    await shown(page, "#rate-note", /over ([89]|\d\d+) tokens/);
    t.diagnostic(await page.textContent("#answer"));
    assert.equal((await page.textContent("#answer")).slice(0, native.length), native);
  },
);
