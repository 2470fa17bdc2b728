import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { root } from "../../bindings/web/test/browser.js";
import { loseDevice, shown, visit } from "./site.js";
import { safetensors } from "./tiny-model.js";

const settled = (page) => page.locator('#explore[aria-busy="false"]').waitFor();
const number = async (page, selector) => parseFloat(await page.textContent(selector));

/** Moves the map's cursor by keyboard, and returns the weight under it in percent. */
async function weight(page, query, key) {
  await settled(page);
  await page.locator("#map").blur();
  await page.focus("#map");
  for (const name of ["ArrowUp", ...Array(query).fill("ArrowDown"), ...Array(key).fill("ArrowRight")])
    await page.keyboard.press(name);
  return parseFloat((await page.textContent("#cursor")).split(": ")[1]);
}

/** With queries of 0, every visible key has the same weight. */
function level(shape) {
  const tensor = (fill) => ({ dtype: "F16", shape, data: new Uint16Array(shape.reduce((a, b) => a * b)).fill(fill) });
  return safetensors({ q: tensor(0), k: tensor(0x3c00), v: tensor(0x3c00) });
}

async function drop(page, name, bytes) {
  const dataTransfer = await page.evaluateHandle(
    ([name, bytes]) => {
      const transfer = new DataTransfer();
      transfer.items.add(new File([bytes], name));
      return transfer;
    },
    [name, new Uint8Array(bytes)],
  );
  await page.dispatchEvent("#map", "drop", { dataTransfer });
  await settled(page);
}

test("Explore", async (t) => {
  const page = await visit(t, "explore");

  await t.test("shows the sample's error and skipped tiles", async () => {
    await shown(page, "#error", /e-/);
    assert.ok((await number(page, "#error")) < 6e-3);
    const causal = await number(page, "#skipped");
    await page.check("#window");
    await settled(page);
    assert.ok(causal > 30 && (await number(page, "#skipped")) > causal);
    await page.uncheck("#window");
    await page.uncheck("#causal");
    await settled(page);
    assert.equal(await number(page, "#skipped"), 0);
    await page.check("#causal");
  });

  await t.test("draws a dropped file's true weights, and its name as text", async () => {
    await drop(page, "<img src=x>.safetensors", level([1, 100, 2, 64]));
    assert.equal(await page.textContent("#source"), "<img src=x>.safetensors");
    assert.deepEqual([await weight(page, 3, 1), await weight(page, 3, 4), await weight(page, 79, 70)], [25, 0, 1.25]);
    await page.fill("#window-size", "1");
    assert.deepEqual([await weight(page, 3, 1), await weight(page, 3, 2)], [0, 50]);
    // All at once, since each mix of them is a shader to compile.
    await page.evaluate(() => {
      for (const id of ["softcap", "alibi", "sinks"]) document.getElementById(id).checked = true;
    });
    await page.fill("#sinks-size", "0");
    const near = Math.exp(-(2 ** -4));
    assert.ok(Math.abs((await weight(page, 3, 2)) - (100 * near) / (2 + near)) < 0.1);
    assert.match(await page.textContent("#call"), /alibi_slopes, sinks.*left: 1.*softcap: 5/s);
  });

  await t.test("takes heads before tokens, without a batch", async () => {
    await drop(page, "heads.safetensors", level([2, 300, 64]));
    await page.selectOption("#axes", "heads");
    await shown(page, "#source-shape", /300 queries × 300 keys · heads 2\/2/);
    await settled(page);
    assert.match(await page.textContent("#error-note"), /last 256 queries/);
  });

  await t.test("says what is wrong with a bad file, and keeps the last good one", async () => {
    for (const [bytes, message] of [
      [Buffer.from("q,k,v\n1,2,3\n"), /expected a whole safetensors file/],
      [level([1, 4, 2, 64]).subarray(0, 900), /expected a whole safetensors file/],
      [level([4, 64]), /`q`: found shape \[4, 64\]/],
      [level([1, 0, 0, 64]), /0 heads/],
      [readFileSync(join(root, "conformance/cases/packed.safetensors")), /packed or paged/],
    ]) {
      await page.setInputFiles("#file", { name: "<i>bad</i>", mimeType: "text/plain", buffer: bytes });
      assert.match(
        await shown(page, "#explore-notice", message),
        /^<i>bad<\/i> cannot be shown.*Choose a safetensors file/,
      );
    }
    assert.equal(await page.textContent("#source"), "heads.safetensors");
  });

  await t.test("recovers from a lost device", async () => {
    await loseDevice(page);
    await shown(page, "#explore-notice", /The GPU device was lost/);
    await page.getByRole("button", { name: "Try again" }).click();
    await page.locator("#explore-notice").waitFor({ state: "hidden" });
    assert.ok((await weight(page, 0, 0)) > 0);
  });
});

test("without WebGPU the page says so, and on a phone it fits and works by keyboard", async (t) => {
  const page = await visit(t, "explore", {
    inPage: "delete Navigator.prototype.gpu",
    viewport: { width: 340, height: 700 },
  });
  await shown(page, "#support", /no WebGPU.*Use a current/);
  assert.equal(await weight(page, 0, 0), 100);
  await page.focus("#explore-tab");
  for (const [view, button] of [["benchmark", "#run"], ["generate", "#download"], ["explore"]]) {
    await page.keyboard.press("ArrowRight");
    assert.ok(await page.isVisible(`#${view}`));
    if (button) assert.ok(await page.isDisabled(button));
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 340);
  }
});
