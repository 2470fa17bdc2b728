// The benchmark's measurements, one length at a time.
import { expose } from "comlink";
import { Device, type Named, type Tensor, TilefoldError } from "tilefold";
import { reportLoss } from "../engine";
import { relativeError } from "../relative-error";
import { DIM, fillWithNoise, HEADS, threePass } from "./shaders";

/** A timed batch of calls lasts about this long, unless one call does. */
const BATCH_MS = 80;
const MOST_CALLS = 200;
/** Both keep f16 results, and the three passes f16 weights too. */
const AGREEMENT = 5e-3;
const DECODE = { batch: 8, heads: 16, kvHeads: 4, dim: 128, page: 16 };

export interface Measure {
  /** Nothing, where the tensors were only allocated. */
  ms: number | undefined;
  bytes: number;
}

/** Nothing, where the tensors do not fit. */
export type Outcome = Measure | undefined;

const opening = Device.open();
void opening.then(
  ({ gpu }) => reportLoss(gpu),
  () => {},
);

/** The tensors of one measurement, which are freed together. */
class Bench {
  readonly #owned: { destroy(): void }[] = [];

  constructor(
    readonly device: Device,
    readonly timed: boolean,
  ) {}

  static async measure(timed: boolean, work: (bench: Bench) => Promise<Measure>): Promise<Outcome> {
    const bench = new Bench(await opening, timed);
    try {
      return await work(bench);
    } catch (error) {
      if (error instanceof TilefoldError && ["Limit", "OutOfMemory"].includes(error.kind)) return undefined;
      throw error;
    } finally {
      for (const owned of bench.#owned) owned.destroy();
    }
  }

  own<T extends { destroy(): void }>(owned: T): T {
    this.#owned.push(owned);
    return owned;
  }

  /** A tensor that the page's shaders can bind whole. */
  async zeros(shape: number[]): Promise<Tensor> {
    const bytes = shape.reduce((product, length) => product * length, 2);
    if (bytes > Math.min(2 ** 32 - 1, this.device.gpu.limits.maxStorageBufferBindingSize)) {
      throw new TilefoldError("Limit", "larger than a binding");
    }
    return this.own(await this.device.zeros(shape, "f16"));
  }

  async noise(shape: number[], seed: number): Promise<Tensor> {
    const tensor = await this.zeros(shape);
    if (this.timed) await fillWithNoise(this.device, tensor, seed);
    return tensor;
  }

  async prefill(length: number): Promise<Record<"q" | "k" | "v" | "out", Tensor>> {
    const shape = [1, length, HEADS, DIM];
    const [q, k, v] = [await this.noise(shape, 1), await this.noise(shape, 2), await this.noise(shape, 3)];
    return { q, k, v, out: await this.zeros(shape) };
  }

  /** Milliseconds a call, by the clock, from submitting a batch of them until the GPU is done. */
  async time(call: () => unknown): Promise<number> {
    const batch = async (calls: number): Promise<number> => {
      const start = performance.now();
      await Promise.all([...Array.from({ length: calls }, call), this.device.gpu.queue.onSubmittedWorkDone()]);
      return (performance.now() - start) / calls;
    };
    // The first call compiles.
    await batch(1);
    const once = await batch(1);
    if (once > 4 * BATCH_MS) return once;
    const calls = Math.min(MOST_CALLS, Math.ceil(BATCH_MS / once));
    const [a, b, c] = [await batch(calls), await batch(calls), await batch(calls)];
    return Math.max(Math.min(a, b), Math.min(Math.max(a, b), c));
  }

  async tilefold(tensors: Named<Tensor>): Promise<Measure> {
    const plan = this.own(await this.device.plan("forward", tensors));
    const ms = this.timed ? await this.time(() => plan.run(tensors)) : undefined;
    await this.device.check();
    return { ms, bytes: bytesOf(tensors) + plan.choice.workspace_bytes };
  }
}

function bytesOf(tensors: Record<string, Tensor | undefined>): number {
  return Object.values(tensors).reduce((sum, tensor) => sum + (tensor?.buffer.size ?? 0), 0);
}

function ours(length: number, timed: boolean): Promise<Outcome> {
  return Bench.measure(timed, async (bench) => bench.tilefold(await bench.prefill(length)));
}

/** It also checks that the two agree, on the last tile of queries. */
function theirs(length: number, timed: boolean): Promise<Outcome> {
  return Bench.measure(timed, async (bench) => {
    const tensors = { scores: await bench.zeros([HEADS, length, length]), ...(await bench.prefill(length)) };
    if (!timed) return { ms: undefined, bytes: bytesOf(tensors) };
    const ms = await bench.time(await threePass(bench.device.gpu, tensors, length));
    const last = { shape: [1, 64, HEADS, DIM], offset: (length - 64) * HEADS * DIM };
    const out = await bench.zeros(last.shape);
    await bench.device.run("forward", { q: tensors.q.view(last), k: tensors.k, v: tensors.v, out });
    const difference = relativeError(await tensors.out.view(last).read(), await out.read());
    if (!(difference < AGREEMENT)) throw new Error(`at ${length} tokens the two results differ by ${difference}`);
    return { ms, bytes: bytesOf(tensors) };
  });
}

/** Its bytes are the cache that one step reads. */
function decode(length: number, timed: boolean): Promise<Outcome> {
  return Bench.measure(timed, async (bench) => {
    const { batch, heads, kvHeads, dim, page } = DECODE;
    const [pages, query] = [(batch * length) / page, [batch, 1, heads, dim]];
    const pool = [pages, page, kvHeads, dim];
    const cache = { k_cache: await bench.noise(pool, 1), v_cache: await bench.noise(pool, 2) };
    const indices = async (data: Int32Array, ...shape: number[]): Promise<Tensor> =>
      bench.own(await bench.device.tensor({ data, shape }));
    // An odd step visits each of a power of two of pages once.
    const shuffled = Int32Array.from({ length: pages }, (_, n) => (n * 7919) % pages);
    const { ms } = await bench.tilefold({
      ...cache,
      q: await bench.noise(query, 3),
      out: await bench.zeros(query),
      block_table: await indices(shuffled, batch, length / page),
      cache_seqlens: await indices(new Int32Array(batch).fill(length), batch),
    });
    return { ms, bytes: bytesOf(cache) };
  });
}

const api = { ours, theirs, decode };
export type Api = typeof api;
expose(api);
