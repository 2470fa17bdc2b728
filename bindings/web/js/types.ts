/** The type of a tensor's elements. `e4m3` and `i8` are for caches, and `bool`, one byte each, for masks. */
export type DType = "f16" | "bf16" | "f32" | "i32" | "e4m3" | "i8" | "bool";

/** A `Float32Array`, `Float16Array`, `Int32Array` or `Int8Array`; or a `Uint16Array` or `Uint8Array` of the dtype's bits. */
export type Data = ArrayBufferView;

/** A tensor in a typed array. Floats are rounded to `dtype`, which is the array's own by default. */
export interface HostTensor {
  data: Data;
  shape: readonly number[];
  dtype?: DType;
}

/** Where a view's elements lie in its buffer. Strides and the offset count elements; by default there are no gaps. */
export interface Layout {
  shape: readonly number[];
  strides?: readonly number[];
  offset?: number;
}

/** What a tensor is to an operation. docs/semantics.md, docs/masks.md and docs/serving.md give the shapes. */
export type Role =
  | "q"
  | "k"
  | "v"
  | `cu_seqlens_${"q" | "k"}`
  | `${"k" | "v"}_${"cache" | "scale"}`
  | "block_table"
  | `cache_${"seqlens" | "batch_idx" | "leftpad"}`
  | `rotary_${"cos" | "sin"}`
  | "alibi_slopes"
  | "sinks"
  | "bias"
  | `${"" | "block_" | "tree_"}mask`
  | "prefix_lens"
  | "slot_mapping"
  | "page_copies"
  | `${"out" | "lse"}${"" | "_a" | "_b"}`
  | `d${"out" | "lse" | "q" | "k" | "v" | "sinks" | "bias"}`;

/** A call's tensors, by name. */
export type Named<T> = { [role in Role]?: T | undefined };

/** What a call computes. */
export type Operation = "forward" | "backward" | "merge" | "write_cache" | "copy_pages";

/** A model runs `prepare` once a step, which reads lengths, pages and a mask, and `compute` once a layer. */
export type Stage = "all" | "prepare" | "compute";

/** How to attend. The names are those of the Rust API, and of error messages. */
export interface Options {
  /** What multiplies q·k. The default is D^-½. */
  scale?: number;
  /** Whether a query sees no key after its own position. */
  causal?: boolean;
  /** Whether the last query stands at the last key, as by default, or the first at the first. */
  alignment?: "bottom_right" | "top_left";
  /** How many earlier and later keys a query sees. A side that is left out is unbounded. */
  window?: { left?: number; right?: number };
  /** The length of the chunks within which queries see keys, as in Llama 4. */
  chunk?: number;
  /** The queries and the keys that one entry of `block_mask` stands for. The keys are a multiple of 16. */
  block_size?: readonly [number, number];
  /** For a cache without `v_cache`: how many of each key's first elements are also its value. */
  latent?: number;
  /** A positive cap c that turns each score s into c·tanh(s / c). */
  softcap?: number;
  /** Dropout on the probabilities. Give the backward pass the same seed. */
  dropout?: { probability: number; seed: number | bigint };
  /** Where this call lies in a longer sequence, or among more heads. */
  offsets?: { query?: number; key?: number; head?: number };
  /** Whether rotary embedding pairs neighbouring elements instead of the two halves. */
  rotary_interleaved?: boolean;
  /** Whether the results that tilefold allocates are f32 instead of the inputs' dtype. */
  f32_output?: boolean;
  /** Whether a sequence's bits must depend neither on its batch-mates nor on how its prompt was chunked. */
  batch_invariant?: boolean;
  /** Whether the backward pass adds to the given f32 gradients instead of overwriting them. */
  accumulate?: boolean;
  /** Whether the backward pass computes `dbias` even if that tensor is not given. */
  bias_gradient?: boolean;
  /** Whether neighbouring sequences that start with the same pages read them once. */
  shared_prefix?: boolean;
  /** The most queries that a packed sequence is expected to have. A wrong value only costs time. */
  max_query_len?: number;
  /** The most keys that a sequence is expected to have. A wrong value only costs time. */
  max_key_len?: number;
  /** Into how many parts to split each sequence's keys. By default the planner picks. */
  splits?: number;
}

/** What a plan runs. */
export interface Choice {
  /** The kernel family and its tile, as text. */
  kernels: string;
  /** The queries times grouped heads, and the keys, that a workgroup takes at a time. */
  tile: { rows: number; keys: number } | undefined;
  /** Dispatches in the compute stage. */
  launches: number;
  /** The scratch memory that the plan holds. */
  workspace_bytes: number;
}
