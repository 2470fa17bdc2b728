// The conformance cases through the package, judged by the native harness; and every shader through Chrome's compiler.
import assert from "node:assert/strict";
import { cpSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { launch, root, run, scratch, serve } from "./browser.js";

// SwiftShader takes a while over each kernel variant, so by default the stored cases run, and a few that reach the
// other operations and options with little more to compile.
const SOME = [
  "stored/",
  "masks/top-left",
  "layouts/views-at-element-3",
  "splits/merging",
  "append/by-slot",
  "append/copying",
  "faults/a-page-number",
  "faults/a-slot",
  "positions/chunks-start-over",
  "8-bit/latent-decode",
];
const wanted = process.env.TILEFOLD_WEB_CASES?.split(",") ?? SOME;
const names = wanted.includes("all") ? [] : wanted;

const folder = scratch("conformance");
const native = (...args) =>
  JSON.parse(run(join(root, "target/debug/examples/cases"), [args[0], folder, ...args.slice(1)]));
cpSync(join(root, "bindings/web/dist"), join(folder, "tilefold"), { recursive: true });
writeFileSync(join(folder, "index.html"), "<!doctype html>");
const browser = await launch();
const page = await browser.newPage();
await page.goto(await serve(folder));
after(() => browser.close());

async function runCase({ operation, tensors, options }) {
  const { Device } = await import("./tilefold/index.js");
  const device = (globalThis.device ??= await Device.open());
  const [memories, views, files] = [{}, {}, {}];
  for (const [role, { file, dtype, layout }] of Object.entries(tensors)) {
    const data = await (await fetch(file)).bytes();
    const size = dtype.endsWith("32") ? 4 : dtype.endsWith("16") ? 2 : 1;
    memories[file] ??= await device.tensor({ data, dtype, shape: [data.length / size] });
    views[role] = memories[file].view(layout);
  }
  if (options.dropout) options.dropout.seed = BigInt(options.dropout.seed);
  await device.run(operation, views, options);
  const report = await device.check().catch(({ kind, message }) => `${kind} ${message}`);
  for (const [file, memory] of Object.entries(memories)) {
    files[file] = await memory.bytes();
    memory.destroy();
  }
  return { report, files };
}

test("the conformance cases", async (t) => {
  const cases = native("write", ...names);
  for (const name of names)
    assert.ok(
      cases.some((entry) => entry.name.startsWith(name)),
      `there is no case ${name}`,
    );
  for (const entry of cases) {
    await t.test(`${entry.name} runs`, async () => {
      const { report, files } = await page.evaluate(runCase, entry);
      for (const [file, bytes] of Object.entries(files)) writeFileSync(join(folder, `${file}.after`), bytes);
      if (entry.fault) assert.match(report, new RegExp(`^BadIndex \`${entry.fault}\``));
      else assert.equal(report, undefined);
    });
  }
  const verdicts = native("judge", ...names);
  assert.equal(verdicts.length, cases.length);
  assert.deepEqual(
    verdicts.filter(({ failure }) => failure),
    [],
  );
});

test("Chrome compiles every browser variant of the shaders, without a warning", async (t) => {
  const shaders = native("shaders");
  t.diagnostic(`${shaders.length} shaders`);
  assert.ok(shaders.length > 100);
  const complaints = await page.evaluate(async (shaders) => {
    const device = await (await navigator.gpu.requestAdapter()).requestDevice({ requiredFeatures: ["subgroups"] });
    const found = [];
    for (const { name, file } of shaders) {
      const { messages } = await device
        .createShaderModule({ code: await (await fetch(file)).text() })
        .getCompilationInfo();
      found.push(...messages.slice(0, 1).map(({ lineNum, message }) => `${name}, ${file}:${lineNum}: ${message}`));
    }
    return found;
  }, shaders);
  assert.deepEqual(complaints.slice(0, 10), []);
});
