import { byId, make } from "./dom";

/** What happened, and what to do about it. */
export interface Trouble {
  title: string;
  advice: string;
}

export const NO_WEBGPU: Trouble = {
  title: "This browser has no WebGPU",
  advice:
    "Use a current Chrome, Edge, Safari or Firefox with hardware acceleration on, and open the page over HTTPS or from localhost. Until then Explore runs on the CPU, and the other two views are off.",
};

/** Troubles that can strike any view, by the library's message. */
const COMMON: [RegExp, Trouble][] = [
  [
    /device was lost/,
    {
      title: "The GPU device was lost",
      advice: "The driver reset it, or the browser took it back. Close other programs that use the GPU, and try again.",
    },
  ],
  [
    /^out of device memory/,
    { title: "The GPU ran out of memory", advice: "Close other tabs and programs that use the GPU, and try again." },
  ],
  [/no WebGPU adapter/, { title: "The browser no longer offers its GPU", advice: "Restart the browser." }],
  [
    /worker failed|module could not be loaded/,
    { title: "Part of this page did not load", advice: "Check your connection, and try again." },
  ],
];

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The trouble that an error is, if it has nothing to do with what the view was given. */
export function commonTrouble(error: unknown): Trouble | undefined {
  return COMMON.find(([pattern]) => pattern.test(messageOf(error)))?.[1];
}

/** A place for bad news. */
export class Notice {
  readonly #box: HTMLElement;

  constructor(id: string) {
    this.#box = byId(id);
  }

  show(expected: Trouble, error?: unknown, retry?: () => void): void {
    const { title, advice } = commonTrouble(error) ?? expected;
    this.#box.replaceChildren(make("h2", title), ...(error ? [make("code", messageOf(error))] : []), make("p", advice));
    if (retry) this.#box.append(Object.assign(make("button", "Try again"), { onclick: retry }));
    this.#box.hidden = false;
    this.#box.scrollIntoView({ block: "nearest" });
  }

  clear(): void {
    this.#box.hidden = true;
  }
}
