import type { Device } from "./device.js";
import { invalid } from "./error.js";
import type { Data, DType, Layout, Named } from "./types.js";
import { type RawTensor, RawTensors } from "./wasm/tilefold_web.js";

const HELD: Record<string, DType> = { Float32Array: "f32", Float16Array: "f16", Int32Array: "i32", Int8Array: "i8" };

/** @internal A typed array's bytes, and the dtype of its elements. */
export function unpack(data: Data, dtype: DType | undefined): [Uint8Array, DType] {
  const halves = data instanceof Uint16Array && (dtype === "f16" || dtype === "bf16");
  const kind = ArrayBuffer.isView(data) ? (data as Uint8Array)[Symbol.toStringTag] : "";
  const held = data instanceof Uint8Array ? (dtype ?? "bool") : halves ? dtype : HELD[kind];
  if (!held) {
    throw invalid("data", data, "a typed array of a dtype, or unsigned bits together with one");
  }
  return [new Uint8Array(data.buffer, data.byteOffset, data.byteLength), held];
}

/** @internal */
export function entries<T>(tensors: Named<T>): [string, T][] {
  if (typeof tensors !== "object" || !tensors) throw invalid("tensors", tensors, "an object such as { q, k, v }");
  return Object.entries(tensors).filter((entry): entry is [string, T] => entry[1] !== undefined);
}

/** @internal */
export function lend(tensors: Named<Tensor>): RawTensors {
  const lent = new RawTensors();
  for (const [name, tensor] of entries(tensors)) {
    if (!(tensor instanceof Tensor)) throw invalid(name, tensor, "a Tensor");
    lent.set(name, tensor.raw);
  }
  return lent;
}

/** A view of device memory. */
export class Tensor {
  readonly dtype: DType;
  readonly shape: readonly number[];
  /** The step along each axis, in elements. */
  readonly strides: readonly number[];
  /** Where the first element lies in `buffer`, in elements. */
  readonly offset: number;
  /** @internal */
  readonly raw: RawTensor;
  readonly #device: Device;

  /** @internal */
  constructor(device: Device, raw: RawTensor) {
    ({ dtype: this.dtype, shape: this.shape, strides: this.strides, offset: this.offset } = raw.layout());
    this.raw = raw;
    this.#device = device;
  }

  /** The memory, for your own shaders and copies. Its usage is `STORAGE | COPY_SRC | COPY_DST`. */
  get buffer(): GPUBuffer {
    const buffer = this.raw.buffer();
    if (!buffer) throw invalid("buffer", buffer, "a GPUBuffer, which the CPU reference's tensors lack");
    return buffer;
  }

  /** Another view of the same memory. Its offset counts from the buffer's start. A view that does not fit throws. */
  view(layout: Layout): Tensor {
    return new Tensor(this.#device, this.raw.view(layout));
  }

  /** Overwrites a contiguous tensor, after the work submitted so far. */
  async write(data: Data): Promise<void> {
    await this.#device.alive(this.raw.write(...unpack(data, this.dtype)));
  }

  /** Waits for the GPU, and gives the elements in row-major order. It rejects, once, if a kernel met a bad index. */
  read(): Promise<Float32Array | Int32Array> {
    return this.#device.alive(this.raw.read(true) as Promise<Float32Array | Int32Array>);
  }

  /** The same as `read`, without widening to 32 bits. */
  bytes(): Promise<Uint8Array> {
    return this.#device.alive(this.raw.read(false) as Promise<Uint8Array>);
  }

  /** Frees the GPU's memory now, for every view of it. Otherwise the garbage collector does, some time later. */
  destroy(): void {
    this.raw.buffer()?.destroy();
  }
}
