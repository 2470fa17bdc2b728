// Attention on one head of a file: its weights from the GPU, and its error against the CPU reference.
import { expose } from "comlink";
import { type Choice, Device, type Named, type Options, readSafetensors, type Tensor } from "tilefold";
import { reportLoss } from "../engine";
import { relativeError } from "../relative-error";

/** The most cells along a side of the map, and the last queries that the slow reference checks. */
const CELLS = 256;
const CHECKED_QUERIES = 256;
/** The keys, or groups of keys, whose weights one call reveals. */
const PROBE_WIDTH = 64;
const MOST_TOKENS = 32768;

export interface Description {
  dtype: string;
  batch: number;
  queries: number;
  keys: number;
  heads: number;
  kvHeads: number;
  headDim: number;
  /** The file's tensors that play no part. */
  ignored: string[];
}

export interface Request {
  head: number;
  options: Options;
  slope: number | undefined;
  sink: number | undefined;
}

/** The weight that each group of queries gives, on average, to each group of keys. */
export interface Weights {
  values: Float32Array;
  rows: number;
  columns: number;
  queriesEach: number;
  keysEach: number;
}

export interface Result {
  weights: Weights;
  tile: Choice["tile"];
  /** ‖got − want‖ / ‖want‖ over the last `checked` queries. */
  error: number;
  checked: number;
}

type Qkv = Record<"q" | "k" | "v", Tensor>;

/** One head's last `count` tokens in the first batch entry, without a copy. */
function slice(tensor: Tensor, head: number, count?: number): Tensor {
  const [, tokens = 0, , width = 0] = tensor.shape;
  const [, tokenStep = 0, headStep = 0] = tensor.strides;
  const offset = head * headStep + (tokens - (count ?? tokens)) * tokenStep;
  return tensor.view({ shape: [1, count ?? tokens, 1, width], strides: tensor.strides, offset });
}

/** A tensor as [B, S, H, D]. */
function arranged(tensor: Tensor, headsFirst: boolean): Tensor {
  if (tensor.shape.length === 3) return arranged(tensor.view({ shape: [1, ...tensor.shape] }), headsFirst);
  if (!headsFirst || tensor.shape.length !== 4) return tensor;
  const swap = ([b = 0, h = 0, s = 0, d = 0]: readonly number[]): number[] => [b, s, h, d];
  return tensor.view({ shape: swap(tensor.shape), strides: swap(tensor.strides) });
}

/** A file's tensors on one device. */
class Copy {
  constructor(
    readonly device: Device,
    readonly qkv: Qkv,
  ) {}

  inputs({ head, slope, sink }: Request, queries?: number): Named<Tensor | Float32Array> {
    const { q, k, v } = this.qkv;
    const kvHead = Math.floor((head * (k.shape[2] ?? 1)) / (q.shape[2] ?? 1));
    const one = (value?: number): Float32Array | undefined => (value === undefined ? value : Float32Array.of(value));
    return {
      q: slice(q, head, queries),
      k: slice(k, kvHead),
      v: slice(v, kvHead),
      alibi_slopes: one(slope),
      sinks: one(sink),
    };
  }

  async attend(inputs: Parameters<Device["attention"]>[0], options: Options): Promise<Float32Array | Int32Array> {
    const { out, lse } = await this.device.attention(inputs, options);
    return out.read().finally(() => [out, lse].forEach((tensor) => tensor.destroy()));
  }
}

let devices: [Device, Device] | undefined;
let file: { gpu: Copy; cpu: Copy; description: Description } | undefined;

async function load(blob: Blob, headsFirst: boolean, hasGpu: boolean): Promise<Description> {
  if (!devices) {
    devices = [await (hasGpu ? Device.open() : Device.reference()), await Device.reference()];
    if (hasGpu) reportLoss(devices[0].gpu);
  }
  const { q, k, v, ...others } = await readSafetensors(await blob.arrayBuffer());
  if (others.cu_seqlens_q || others.k_cache)
    throw new Error("it holds packed or paged sequences, and the map shows dense ones");
  if (!q || !k || !v) throw new Error(`it has no \`${q ? (k ? "v" : "k") : "q"}\``);
  const copy = async (device: Device): Promise<Copy> => {
    const put = async (host: typeof q): Promise<Tensor> => arranged(await device.tensor(host), headsFirst);
    return new Copy(device, { q: await put(q), k: await put(k), v: await put(v) });
  };
  const cpu = await copy(devices[1]);
  // The library says what is wrong with the shapes.
  (await cpu.device.plan("forward", cpu.qkv)).destroy();
  const [batch = 0, queries = 0, heads = 0, headDim = 0] = cpu.qkv.q.shape;
  const [, keys = 0, kvHeads = 0] = cpu.qkv.k.shape;
  if (batch * queries * keys === 0) throw new Error("it has no tokens");
  if (Math.max(queries, keys) > MOST_TOKENS) throw new Error(`it has more than ${MOST_TOKENS} tokens`);
  const description = { dtype: q.dtype, batch, queries, keys, heads, kvHeads, headDim, ignored: Object.keys(others) };
  const gpu = await copy(devices[0]);
  for (const old of Object.values(file?.gpu.qkv ?? {})) old.destroy();
  file = { gpu, cpu, description };
  return description;
}

/** The kernel never stores its weights. But where the values are one-hot, its output is the weights. */
async function weigh(gpu: Copy, { queries, keys }: Description, request: Request): Promise<Weights> {
  const [queriesEach, keysEach] = [Math.ceil(queries / CELLS), Math.ceil(keys / CELLS)];
  const [rows, columns] = [Math.ceil(queries / queriesEach), Math.ceil(keys / keysEach)];
  const values = new Float32Array(rows * columns);
  for (let first = 0; first < columns; first += PROBE_WIDTH) {
    const width = Math.min(PROBE_WIDTH, columns - first);
    const data = new Float32Array(keys * PROBE_WIDTH);
    for (let key = first * keysEach; key < Math.min(keys, (first + width) * keysEach); key++) {
      data[key * PROBE_WIDTH + Math.floor(key / keysEach) - first] = 1;
    }
    const v = { data, shape: [1, keys, 1, PROBE_WIDTH], dtype: gpu.qkv.q.dtype };
    const out = await gpu.attend({ ...gpu.inputs(request), v }, request.options);
    for (let query = 0; query < queries; query++) {
      const row = Math.floor(query / queriesEach);
      const sharers = Math.min(queriesEach, queries - row * queriesEach);
      const cells = values.subarray(row * columns + first).subarray(0, width);
      cells.forEach((sum, n) => (cells[n] = sum + (out[query * PROBE_WIDTH + n] ?? 0) / sharers));
    }
  }
  return { values, rows, columns, queriesEach, keysEach };
}

async function attend(request: Request): Promise<Result> {
  if (!file) throw new Error("no file is loaded");
  const { gpu, cpu, description } = file;
  const checked = Math.min(description.queries, CHECKED_QUERIES);
  const want = await cpu.attend(cpu.inputs(request, checked), { ...request.options, f32_output: true });
  const got = (await gpu.attend(gpu.inputs(request), request.options)).slice(-want.length);
  const { q, k, v } = gpu.inputs(request) as Qkv;
  const plan = await gpu.device.plan("forward", { q, k, v }, request.options);
  plan.destroy();
  const weights = await weigh(gpu, description, request);
  return { weights, tile: plan.choice.tile, error: relativeError(got, want), checked };
}

const api = { load, attend };
export type Api = typeof api;
expose(api);
