// The tarball, installed into another project and used from there.
import assert from "node:assert/strict";
import { readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { launch, root, run, scratch, serve } from "./browser.js";

const project = scratch("project");
const tarball = run(
  "npm",
  ["pack", "--ignore-scripts", "--silent", "--pack-destination", project],
  join(root, "bindings/web"),
).trim();
writeFileSync(join(project, "package.json"), '{ "type": "module" }');
run("npm", ["install", "--offline", `./${tarball}`], project);
const imports = { tilefold: "./node_modules/tilefold/dist/index.js" };
writeFileSync(
  join(project, "index.html"),
  `<!doctype html><script type="importmap">${JSON.stringify({ imports })}</script>`,
);

const [browser, address] = [await launch(), await serve(project)];
after(() => browser.close());
const page = await browser.newPage();
await page.goto(address);
await page.evaluate(async () => {
  const tilefold = await import("tilefold");
  const wave = (shape, phase) => ({
    data: Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, n) => Math.sin(n * phase)),
    shape,
  });
  const qkv = { q: wave([1, 20, 2, 8], 0.7), k: wave([1, 20, 1, 8], 1.9), v: wave([1, 20, 1, 8], 0.3) };
  const outcome = (promise) =>
    promise.then(
      () => "resolved",
      (error) => `${error instanceof tilefold.TilefoldError && error.kind}: ${error.message}`,
    );
  Object.assign(globalThis, { tilefold, wave, qkv, outcome, device: await tilefold.Device.open() });
});
/* global tilefold, wave, qkv, outcome, device */

test("the tarball is under 400 kB", (t) => {
  const { size } = statSync(join(project, tarball));
  t.diagnostic(`${size} bytes`);
  assert.ok(size < 400_000);
});

test("the manual's code type-checks and runs", async () => {
  const blocks = [...readFileSync(join(root, "docs/web.md"), "utf8").matchAll(/```js\n(.*?)```/gs)].map(
    ([, code]) => code,
  );
  assert.ok(blocks.length >= 4);
  writeFileSync(join(project, "manual.js"), blocks.join("\n"));
  writeFileSync(
    join(project, "manual.ts"),
    `${blocks.join("\n")}\n// @ts-expect-error\ndevice.attention({ queries: q });`,
  );
  const flags = ["--ignoreConfig", "--noEmit", "--strict", "--module", "nodenext", "--lib", "esnext,dom", "manual.ts"];
  assert.equal(run(join(root, "bindings/web/node_modules/.bin/tsc"), flags, project), "");
  const printed = await page.evaluate(async () => {
    const lines = [];
    console.log = (values) => lines.push([...values]);
    await import("./manual.js");
    return lines;
  });
  // The first token sees only itself, so its output is its own value.
  const [first, , doubled] = printed;
  first.forEach((value, n) => assert.ok(Math.abs(value - Math.sin(n)) < 1e-5));
  assert.deepEqual(
    doubled,
    first.map((value) => 2 * value),
  );
  assert.ok(printed.flat().every(Number.isFinite));
});

test("typed arrays go in and come out", async () => {
  const found = await page.evaluate(async () => {
    const through = async (data, dtype) => [...(await (await device.tensor({ data, shape: [3], dtype })).read())];
    const rewritten = async (data, dtype) => {
      const tensor = await device.zeros([3], dtype);
      await tensor.write(data);
      return [...(await tensor.read())];
    };
    return [
      await through(Float32Array.of(9, 1, -2, 2049).subarray(1), "f16"),
      await through(Float16Array.of(1, -2, 0.5)),
      await through(Uint16Array.of(0x3f80, 0xc000, 0), "bf16"),
      await through(Int32Array.of(1, -2, 2 ** 31 - 1)),
      await rewritten(Float32Array.of(1, 2, 257), "bf16"),
      await through(Float32Array.of(17, -0.5, 1000), "e4m3"),
      await rewritten(Uint8Array.of(0x38, 0xc0, 0), "e4m3"),
      await rewritten(Int8Array.of(1, -128, 127), "i8"),
      await rewritten(Uint8Array.of(0, 7, 1), "bool"),
      await through(Uint8Array.of(1, 0, 1)),
    ];
  });
  assert.deepEqual(found, [
    [1, -2, 2048],
    [1, -2, 0.5],
    [1, -2, 0],
    [1, -2, 2 ** 31 - 1],
    [1, 2, 256],
    [16, -0.5, 448],
    [1, -2, 0],
    [1, -128, 127],
    [0, 1, 1],
    [1, 0, 1],
  ]);
});

test("an append to a cache in a typed array is returned, not lost", async () => {
  const { cache, wanted } = await page.evaluate(async () => {
    const empty = { data: new Float32Array(20 * 8), shape: [1, 20, 1, 8] };
    const inputs = { ...qkv, k_cache: empty, v_cache: empty, cache_seqlens: Int32Array.of(0) };
    const { k_cache } = await (await tilefold.Device.reference()).run("forward", inputs);
    return { cache: await k_cache.read(), wanted: qkv.k.data };
  });
  assert.deepEqual(cache, wanted);
});

test("blocks hide what chunks do, and a bias gets a gradient on request", async () => {
  const { outs, dbias } = await page.evaluate(async () => {
    const reference = await tilefold.Device.reference();
    const block_mask = { data: Uint8Array.of(1, 0, 0, 1), shape: [2, 2] };
    const bias = new Float32Array(20);
    const results = [
      await reference.attention({ ...qkv, block_mask }, { block_size: [16, 16] }),
      await reference.attention({ ...qkv, bias }, { chunk: 16 }),
    ];
    const inputs = { ...qkv, ...results[1], bias, dout: qkv.q };
    const { dbias } = await reference.backward(inputs, { chunk: 16, bias_gradient: true });
    return { outs: await Promise.all(results.map(({ out }) => out.read())), dbias: await dbias.read() };
  });
  assert.deepEqual(...outs);
  // A constant added to a row changes nothing.
  assert.ok(dbias.length === 20 && dbias.every(Boolean) && Math.abs(dbias.reduce((a, b) => a + b)) < 1e-4);
});

test("a safetensors file is read whole or not at all", async () => {
  const { found, refusals } = await page.evaluate(async () => {
    const read = (entry, ...data) => {
      const header = new TextEncoder().encode(JSON.stringify({ __metadata__: {}, prefix_lens: entry }));
      return tilefold.readSafetensors(
        Uint8Array.of(9, header.length, ...Array(7).fill(0), ...header, ...data).subarray(1),
      );
    };
    const [entry, seven] = [{ dtype: "I64", shape: [1], data_offsets: [0, 8] }, [7, 0, 0, 0, 0, 0, 0, 0]];
    const { prefix_lens } = await read(entry, ...seven);
    const changes = [{ data_offsets: [1, 9] }, { data_offsets: [-8, 0] }, { shape: [2] }, { dtype: "U64" }];
    const refused = [read(null), ...changes.map((change) => read({ ...entry, ...change }, ...seven))];
    return {
      refusals: await Promise.all(refused.map(outcome)),
      found: await (await device.tensor(prefix_lens)).read(),
    };
  });
  assert.deepEqual(found, Int32Array.of(7));
  assert.match(refusals.pop(), /^Invalid: `prefix_lens`: found dtype U64/);
  for (const refusal of refusals) assert.match(refusal, /^Invalid: `file`: .* a whole safetensors file/);
});

test("bad input rejects with the library's message", async () => {
  const messages = await page.evaluate(async () => {
    const gone = await device.tensor(qkv.q);
    gone.destroy();
    const pool = await tilefold.PagePool.create(2, 16);
    const foreign = await (await tilefold.Device.reference()).tensor(qkv.q);
    const calls = [
      () => device.attention({ ...qkv, k: wave([1, 20, 1, 4], 1) }),
      () => device.attention({ ...qkv, v: { ...qkv.v, shape: [1, 21, 1, 8] } }),
      () => device.attention({ ...qkv, v: [1, 2] }),
      () => device.attention({ ...qkv, query: qkv.q }),
      () => device.attention({ ...qkv, q: foreign }),
      () => device.attention(qkv, { casual: true }),
      () => device.attention(qkv, { causal: "no" }),
      () => device.attention(qkv, { window: { left: -1 } }),
      () => device.attention(qkv, { softcap: 0 }),
      () => device.attention(qkv, { block_size: [16] }),
      () => device.attention({ ...qkv, mask: new Uint8Array(19) }),
      () => device.attention(),
      () => device.zeros([2 ** 20, 2 ** 20]),
      async () => (await tilefold.Device.reference()).zeros([2 ** 20, 2 ** 20]),
      async () => (await device.zeros([1])).view({ shape: [2 ** 30], strides: [0] }).read(),
      () => device.tensor({ data: Float32Array.of(1.5), shape: [1], dtype: "i32" }),
      () => device.attention({ ...qkv, q: gone }),
      () => gone.read(),
      () => tilefold.readSafetensors(new Uint8Array(100)),
      async () => pool.allocate(33),
      () => device.attention(qkv),
    ];
    const messages = [];
    for (const call of calls) messages.push(await outcome(call()));
    return messages;
  });
  [
    /^Invalid: `k`: found shape \[1, 20, 1, 4\]/,
    /^Invalid: in `v`, `data`: found 160 elements of f32, expected 168/,
    /^Invalid: in `v`, `tensor`: found Array/,
    /^Invalid: `tensors`: found "query", expected one of q, k, v/,
    /^Invalid: `q`: found a tensor of another device/,
    /^Invalid: `options`: found "casual", expected one of scale, causal/,
    /^Invalid: `causal`: found "no"/,
    /^Invalid: `left`: found -1/,
    /^Invalid: `softcap`: found 0/,
    /^Invalid: `block_size`: found 16, expected \[queries, keys\]/,
    /^Invalid: `mask`: found shape \[19\]/,
    /^Invalid: `tensors`: found Undefined/,
    /^Limit: a buffer's size in bytes is 4398046511104/,
    /^OutOfMemory: /,
    /^Limit: the number of bytes in one copy/,
    /^Invalid: `data`: found 1 elements of f32, expected 1 of i32/,
    /^Device: .*destroyed/s,
    /^Device: .*destroyed/s,
    /^Invalid: `file`/,
    /^PoolFull: .*3 more pages are needed and 2 are free/,
    /^resolved$/,
  ].forEach((pattern, n) => assert.match(messages[n], pattern));
});

test("a lost device rejects every call", async () => {
  const messages = await page.evaluate(async () => {
    const doomed = await tilefold.Device.open();
    const tensor = await doomed.tensor(qkv.q);
    doomed.destroy();
    return Promise.all([tensor.read(), tensor.write(qkv.q.data), doomed.attention(qkv), doomed.check()].map(outcome));
  });
  for (const message of messages) assert.match(message, /^Device: .*the device was lost/);
});

test("without WebGPU, opening says what to do", async () => {
  const bare = await browser.newPage();
  await bare.goto(address);
  const message = await bare.evaluate(async () => {
    delete Navigator.prototype.gpu;
    return (await import("tilefold")).Device.open().catch(({ kind, message }) => `${kind}: ${message}`);
  });
  assert.match(message, /^Unavailable: this browser offers no WebGPU adapter\. Use/);
});
