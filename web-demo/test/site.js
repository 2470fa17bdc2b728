// The built site in Chromium. Nothing leaves loopback: a test that needs Hugging Face plays its part.
import assert from "node:assert/strict";
import { join } from "node:path";
import { after } from "node:test";
import { launch, root, serve } from "../../bindings/web/test/browser.js";

const [browser, address] = [await launch(), await serve(join(root, "web-demo/dist"))];
after(() => browser.close());

/** Lets a test lose a worker's device, by calling `device.destroy()` in it. */
const KEEP_DEVICE = `{
  const request = GPUAdapter.prototype.requestDevice;
  GPUAdapter.prototype.requestDevice = async function (wanted) { return (self.device = await request.call(this, wanted)); };
}`;

/** Opens a view. `inPage` runs before the page's script, and `inWorkers` before each worker's. */
export async function visit(t, view, { inPage, inWorkers = "", ...options } = {}) {
  const context = await browser.newContext({ permissions: ["clipboard-read", "clipboard-write"], ...options });
  context.setDefaultTimeout(180_000);
  await context.route(
    (url) => !url.href.startsWith(address),
    (route) => route.abort(),
  );
  await context.route("**/worker-*.js", async (route) => {
    const response = await route.fetch();
    await route.fulfill({ response, body: `${KEEP_DEVICE};${inWorkers};${await response.text()}` });
  });
  const [page, uncaught] = [await context.newPage(), []];
  page.on("pageerror", (error) => uncaught.push(error.message));
  t.after(async () => {
    await context.close();
    assert.deepEqual(uncaught, []);
  });
  if (inPage) await page.addInitScript(inPage);
  await page.goto(`${address}#/${view}`);
  return page;
}

/** Waits until an element shows matching text, and returns all its text. A notice that is not awaited fails at once. */
export async function shown(page, selector, pattern) {
  const wanted = page.locator(selector).filter({ hasText: pattern, visible: true });
  const notice = page.locator("section .notice:visible");
  await (selector.includes("notice") ? wanted : wanted.or(notice).first()).waitFor();
  assert.equal(await wanted.count(), 1, (await notice.allTextContents()).join());
  return wanted.textContent();
}

export function loseDevice(page) {
  return page.workers().at(-1).evaluate("device.destroy()");
}
