import type { Device } from "./device.js";
import { TilefoldError } from "./error.js";
import { lend, Tensor } from "./tensor.js";
import type { Choice, Named, Role, Stage } from "./types.js";
import type { RawPlan } from "./wasm/tilefold_web.js";

/** Compiled kernels and their scratch memory, good for any tensors with the planned layouts. */
export class Plan {
  /** What it runs. */
  readonly choice: Choice;
  readonly #device: Device;
  readonly #written: Role[];
  #raw: RawPlan | undefined;

  /** @internal */
  constructor(device: Device, raw: RawPlan) {
    this.choice = raw.choice();
    this.#device = device;
    this.#written = raw.written() as Role[];
    this.#raw = raw;
  }

  /**
   * Submits the work at once, and resolves to the tensors that it writes as soon as the browser has accepted it.
   * Results that `tensors` lacks are allocated, so pass them back in to run without allocating.
   */
  async run(tensors: Named<Tensor>, stage: Stage = "all"): Promise<Named<Tensor>> {
    if (!this.#raw) throw new TilefoldError("Invalid", "the plan has been destroyed");
    const made = await this.#device.alive(this.#raw.run(stage, lend(tensors)));
    const result = (role: Role): Tensor | undefined =>
      made[role] ? new Tensor(this.#device, made[role]) : tensors[role];
    return Object.fromEntries(this.#written.map((role) => [role, result(role)]));
  }

  /** Frees the scratch memory now. Work that is already submitted still finishes. */
  destroy(): void {
    this.#raw?.free();
    this.#raw = undefined;
  }
}
