// What a run has measured so far, as charts and as text.
import { byId, say } from "../dom";
import { count, duration, short, size } from "../format";
import { plot } from "./chart";
import type { Measure } from "./worker";

export const LENGTHS = [256, 512, 1024, 2048, 4096, 8192, 16384, 32768];
export const DECODE_LENGTHS = [256, 1024, 4096, 16384];

/** A quantity by length. */
type Points = Map<number, number>;
type Pair = Record<"ours" | "theirs", Points>;

const perSecond = (bytes: number): string => `${size(bytes)}/s`;

function points(measures: Map<number, Measure>, read: (measure: Measure) => number | undefined): Points {
  const found: Points = new Map();
  for (const [length, measure] of measures) {
    const value = read(measure);
    if (value !== undefined) found.set(length, value);
  }
  return found;
}

/** How the two compare at the longest length that both have. */
function versus({ ours, theirs }: Pair, better: string, worse: string): string | undefined {
  const length = [...theirs.keys()].findLast((length) => ours.has(length));
  if (!length) return undefined;
  const gain = Number(theirs.get(length)) / Number(ours.get(length));
  return `${short(Math.max(gain, 1 / gain))}× ${gain >= 1 ? better : worse} at ${count(length)} tokens`;
}

function table(head: string[], body: string[][]): string {
  const width = (column: number): number => Math.max(...[head, ...body].map((row) => row[column]?.length ?? 0));
  const rule = head.map((_, n) => ":".padStart(width(n), "-"));
  const line = (row: string[]): string => `| ${row.map((cell, n) => cell.padStart(width(n))).join(" | ")} |`;
  return [head, rule, ...body].map(line).join("\n");
}

export class Results {
  readonly ours = new Map<number, Measure>();
  readonly theirs = new Map<number, Measure>();
  readonly decode = new Map<number, Measure>();
  /** The first length at which the three passes do not fit. */
  wall: number | undefined;

  constructor(readonly adapter: string) {}

  #pair(field: keyof Measure): Pair {
    const read = (measure: Measure): number | undefined => measure[field];
    return { theirs: points(this.theirs, read), ours: points(this.ours, read) };
  }

  #rates(): Points {
    return points(this.decode, ({ ms, bytes }) => ms && (bytes / ms) * 1e3);
  }

  show(): void {
    const [time, memory, ours] = [this.#pair("ms"), this.#pair("bytes"), this.#rates()];
    const shared = { lengths: LENGTHS, wall: this.wall };
    plot(byId("time-chart"), { ...shared, series: time, label: duration, empty: [-1, 3] });
    plot(byId("memory-chart"), { ...shared, series: memory, label: size, empty: [6, 10] });
    plot(byId("decode-chart"), { lengths: DECODE_LENGTHS, series: { ours }, label: perSecond, empty: [9, 12] });
    const longest = [...ours].map(([keys, rate]) => `${perSecond(rate)} at ${count(keys)} tokens`).at(-1);
    say({
      "time-summary": versus(time, "faster", "slower") ?? "For one call. Lower is better.",
      "memory-summary": versus(memory, "less", "more") ?? "Inputs, output and scratch.",
      "decode-summary": longest ?? "Cache read each second.",
      report: this.markdown(),
    });
    byId("results").hidden = byId<HTMLButtonElement>("copy").disabled = this.ours.size === 0;
  }

  markdown(): string {
    const cells = (length: number, { ours, theirs }: Pair, label: (value: number) => string): string[] => {
      const cell = (value?: number): string => (value === undefined ? "not run" : label(value));
      return [cell(ours.get(length)), length >= (this.wall ?? Infinity) ? "does not fit" : cell(theirs.get(length))];
    };
    const [time, memory] = [this.#pair("ms"), this.#pair("bytes")];
    const prefill = [...this.ours.keys()].map((n) => [
      count(n),
      ...cells(n, time, duration),
      ...cells(n, memory, size),
    ]);
    const decode = [...this.#rates()].map(([length, rate]) => [count(length), perSecond(rate)]);
    return [
      `tilefold on ${this.adapter}`,
      "Prefill: f16, 8 heads of 64, no mask",
      table(["Tokens", "tilefold time", "Three-pass time", "tilefold memory", "Three-pass memory"], prefill),
      "Decode: f16, 8 sequences, heads 16/4 of 128, pages of 16",
      table(["Tokens", "Bandwidth"], decode),
      navigator.userAgent,
    ].join("\n\n");
  }
}
