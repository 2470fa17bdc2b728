import assert from "node:assert/strict";
import { test } from "node:test";
import { loseDevice, shown, visit } from "./site.js";

// A GPU whose buffers hold the scores of 256 tokens and no more, and whose clock runs fast so that it is soon too slow.
const SMALL_GPU = `for (const name of ["maxBufferSize", "maxStorageBufferBindingSize"])
  Object.defineProperty(GPUSupportedLimits.prototype, name, { get: () => 2 ** 21 });
  const now = performance.now.bind(performance);
  performance.now = () => 10 * now()`;

test("Benchmark", async (t) => {
  const page = await visit(t, "benchmark", { inWorkers: SMALL_GPU });

  await t.test("can be cancelled", async () => {
    await page.click("#run");
    await shown(page, "#benchmark-status", /tilefold on 256/);
    assert.ok(await page.isVisible("#benchmark-progress"));
    await page.getByRole("button", { name: "Cancel" }).click();
    await shown(page, "#benchmark-status", /Cancelled/);
  });

  await t.test("plots and copies its results", async () => {
    await page.click("#run");
    await shown(page, "#benchmark-status", /^Done\. At 512 tokens the stored scores no longer fit/);
    assert.equal(await page.locator("#time-chart .theirs circle").count(), 1);
    assert.equal(await page.locator("#decode-chart circle").count(), 1);
    assert.ok((await page.locator("#memory-chart .ours circle").count()) >= 2);
    await page.click("#copy");
    const copied = await page.evaluate(() => navigator.clipboard.readText());
    assert.match(copied, /256 \| +[\d.]+ m?s \| +[\d.]+ m?s \| +[\d.]+ MB \| +2\.1 MB/);
    assert.match(copied, /512 \|.*does not fit.*B\/s/s);
  });

  await t.test("reports a lost device", async () => {
    await page.click("#run");
    await shown(page, "#benchmark-status", /Three passes/);
    await loseDevice(page);
    await shown(page, "#benchmark-notice", /The GPU device was lost/);
  });
});
