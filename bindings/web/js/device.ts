import { invalid, TilefoldError } from "./error.js";
import { load } from "./module.js";
import { Plan } from "./plan.js";
import { entries, lend, Tensor, unpack } from "./tensor.js";
import type { DType, HostTensor, Named, Operation, Options } from "./types.js";
import { RawDevice } from "./wasm/tilefold_web.js";

/** A tensor on the device, or one to copy there for this call. A bare array has one axis. */
export type Input = Tensor | HostTensor | Int32Array | Float32Array | Uint8Array;

/** What attention returns. */
export interface Output {
  /** Shaped like `q`, with the values' head dimension. */
  out: Tensor;
  /** The natural log of each softmax's denominator: `[B, H, Sq]`, or `[H, Tq]` when packed. */
  lse: Tensor;
}

/** What the backward pass returns, shaped like the inputs. */
export interface Gradients {
  dq: Tensor;
  dk: Tensor;
  dv: Tensor;
  dsinks?: Tensor;
  /** With the option `bias_gradient`. */
  dbias?: Tensor;
}

/** A GPU, or the CPU reference. */
export class Device {
  readonly #raw: RawDevice;
  #lost: TilefoldError | undefined;

  private constructor(raw: RawDevice) {
    this.#raw = raw;
    void raw.gpu()?.lost.then(({ reason, message }) => {
      this.#lost = new TilefoldError("Device", `device error: the device was lost (${message || reason})`);
    });
  }

  /** Opens the browser's fastest adapter, with its highest limits, and with subgroups, f16 and timestamps if it has them. */
  static async open(): Promise<Device> {
    await load();
    return new Device(await RawDevice.open());
  }

  /** The float64 reference. It needs no WebGPU, is slow, and keeps its thread busy while it runs. */
  static async reference(): Promise<Device> {
    await load();
    return new Device(RawDevice.reference());
  }

  /** The WebGPU device, for your own shaders. Their work and tilefold's runs in the order that it is submitted. */
  get gpu(): GPUDevice {
    const gpu = this.#raw.gpu();
    if (!gpu) throw invalid("gpu", gpu, "a GPUDevice, which the CPU reference lacks");
    return gpu;
  }

  /** A contiguous copy of a typed array. */
  async tensor(host: HostTensor): Promise<Tensor> {
    if (!host?.data) throw invalid("tensor", host, "a Tensor, or { data, shape }");
    const [bytes, held] = unpack(host.data, host.dtype);
    return new Tensor(this, await this.alive(this.#raw.upload(bytes, held, host.shape, host.dtype ?? held)));
  }

  /** A contiguous tensor of zeros. */
  async zeros(shape: readonly number[], dtype: DType = "f32"): Promise<Tensor> {
    return new Tensor(this, await this.alive(this.#raw.zeros(shape, dtype)));
  }

  /** Attention: dense, packed or on a cache, as the tensors imply. With a cache, `k` and `v` are appended to it first. */
  async attention(inputs: Named<Input>, options?: Options): Promise<Output> {
    return (await this.run("forward", inputs, options)) as Output;
  }

  /** The gradients of an attention call, from its inputs and options, its `out` and `lse`, and `dout`. */
  async backward(inputs: Named<Input>, options?: Options): Promise<Gradients> {
    return (await this.run("backward", inputs, options)) as Gradients;
  }

  /** Any operation, once. It resolves to the tensors that it writes. */
  async run(operation: Operation, inputs: Named<Input>, options?: Options): Promise<Named<Tensor>> {
    const tensors: Record<string, Tensor> = {};
    const copies = new Set<Tensor | undefined>();
    let plan: Plan | undefined;
    try {
      for (const [name, input] of entries(inputs)) {
        tensors[name] = input instanceof Tensor ? input : await this.#copy(name, input);
        if (tensors[name] !== input) copies.add(tensors[name]);
      }
      plan = await this.plan(operation, tensors, options);
      const results = await plan.run(tensors);
      for (const result of Object.values(results)) copies.delete(result);
      return results;
    } finally {
      plan?.destroy();
      for (const copy of copies) copy?.destroy();
    }
  }

  /** Checks and compiles a call on tensors with these layouts, so that it can run many times. */
  async plan(operation: Operation, tensors: Named<Tensor>, options: Options = {}): Promise<Plan> {
    return new Plan(this, await this.alive(this.#raw.plan(operation, lend(tensors), options)));
  }

  /** Waits for the GPU, and rejects if a kernel has met a bad length, page or slot since the last check. */
  check(): Promise<void> {
    return this.alive(this.#raw.check());
  }

  /** Frees the device with all its tensors. */
  destroy(): void {
    this.#raw.gpu()?.destroy();
  }

  /** @internal A lost device accepts every call and does nothing, so its calls have to be failed here. */
  async alive<T>(call: Promise<T>): Promise<T> {
    const value = await call;
    if (this.#lost) throw this.#lost;
    return value;
  }

  async #copy(name: string, input: Exclude<Input, Tensor>): Promise<Tensor> {
    try {
      return await this.tensor(ArrayBuffer.isView(input) ? { data: input, shape: [input.length] } : input);
    } catch (error) {
      throw error instanceof TilefoldError ? new TilefoldError(error.kind, `in \`${name}\`, ${error.message}`) : error;
    }
  }
}
