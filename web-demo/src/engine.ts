// Each view computes in a worker, so that the page never waits, and ending the worker frees all that it held.
import { type Remote, wrap } from "comlink";

/** What a call rejects with when the visitor has cancelled it. */
export class Cancelled extends Error {}

/** A worker that exposes a `T`. */
export class Engine<T> {
  readonly #worker: Worker;
  readonly #remote: Remote<T>;
  readonly #waiting = new Set<(error: Error) => void>();
  #ending: Error | undefined;

  /** `onIdleFailure` hears of a failure while no call is waiting to hear of it. */
  constructor(worker: Worker, onIdleFailure?: (error: Error) => void) {
    this.#worker = worker;
    this.#remote = wrap<T>(worker);
    const fail = (message: string): void => {
      const [error, idle] = [new Error(message), this.#waiting.size === 0];
      this.end(error);
      if (idle) onIdleFailure?.(error);
    };
    worker.addEventListener("error", (event) =>
      fail(`the page's worker failed: ${event.message ?? "it did not load"}`),
    );
    worker.addEventListener("message", ({ data }) => data.lost && fail(`the device was lost (${data.lost})`));
  }

  get ended(): boolean {
    return this.#ending !== undefined;
  }

  call<R>(work: (remote: Remote<T>) => Promise<R>): Promise<R> {
    if (this.#ending) return Promise.reject(this.#ending);
    return new Promise((resolve, reject) => {
      this.#waiting.add(reject);
      void work(this.#remote)
        .then(resolve, reject)
        .finally(() => this.#waiting.delete(reject));
    });
  }

  end(reason: Error = new Cancelled()): void {
    this.#ending ??= reason;
    this.#worker.terminate();
    for (const reject of this.#waiting) reject(reason);
  }
}

/** In a worker: tells its `Engine` if this device is lost. */
export function reportLoss(gpu: GPUDevice): void {
  void gpu.lost.then(({ reason, message }) => postMessage({ lost: message || reason }));
}
