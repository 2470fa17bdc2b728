import { load } from "./module.js";
import { RawPool, type Sequence } from "./wasm/tilefold_web.js";

export type { Sequence };

/** Keeps track of which pages of a KV cache belong to which sequence. A call that throws changes nothing. */
export class PagePool {
  readonly #raw: RawPool;

  private constructor(raw: RawPool) {
    this.#raw = raw;
  }

  /** A pool of `pages` free pages of `pageSize` tokens. It holds no device memory. */
  static async create(pages: number, pageSize: number): Promise<PagePool> {
    await load();
    return new PagePool(new RawPool(pages, pageSize));
  }

  /** Pages that no sequence holds. */
  get freePages(): number {
    return this.#raw.free_pages();
  }

  /** Starts a sequence with room for `tokens` tokens. */
  allocate(tokens: number): Sequence {
    return this.#raw.allocate(tokens);
  }

  /** Makes room for more tokens. If they start on a shared page, it returns a row of `page_copies` to run first. */
  extend(sequence: Sequence, tokens: number): Int32Array | undefined {
    return this.#raw.extend(sequence, tokens);
  }

  /** Starts a sequence that shares all of another's pages. Fork only once the tokens are in the cache. */
  fork(sequence: Sequence): Sequence {
    return this.#raw.fork(sequence);
  }

  /** Ends a sequence, and frees the pages that only it held. */
  free(sequence: Sequence): void {
    this.#raw.release(sequence);
  }

  /** The tokens that a sequence has room for. */
  tokens(sequence: Sequence): number {
    return this.#raw.tokens(sequence);
  }

  /** The `block_table` of a batch: one row of `width` entries for each sequence, padded with -1. */
  blockTable(batch: readonly Sequence[], width: number): { data: Int32Array; shape: number[] } {
    const rows = batch.flatMap((sequence) => [...this.#raw.row(sequence, width)]);
    return { data: Int32Array.from(rows), shape: [batch.length, width] };
  }
}
