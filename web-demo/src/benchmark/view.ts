import { byId, say } from "../dom";
import { Cancelled, Engine } from "../engine";
import { count } from "../format";
import { Notice } from "../notice";
import { DECODE_LENGTHS, LENGTHS, Results } from "./results";
import type { Api, Outcome } from "./worker";

/** After a call this slow, the next length would take four times as long, and risk a reset of the driver. */
const SLOWEST_MS = 600;
const NAMES = { ours: "tilefold", theirs: "Three passes", decode: "Decode" };
const FAILED = { title: "The benchmark stopped", advice: "The results so far are still shown. Run it again." };

/** Fills in the results, and sums up where they end. Lengths that are too slow to time still get their memory. */
async function measure(engine: Engine<Api>, results: Results, progress: HTMLProgressElement): Promise<string> {
  const timed = { ours: true, theirs: true, decode: true };
  const take = async (kind: keyof Api, length: number): Promise<Outcome> => {
    say({ "benchmark-status": `${NAMES[kind]} on ${count(length)} tokens…` });
    const outcome = await engine.call((api) => api[kind](length, timed[kind]));
    timed[kind] = (outcome?.ms ?? Infinity) < SLOWEST_MS;
    if (outcome) results[kind].set(length, outcome);
    else if (kind === "theirs") results.wall = length;
    results.show();
    return outcome;
  };

  progress.max = LENGTHS.length + DECODE_LENGTHS.length;
  for (const [n, length] of LENGTHS.entries()) {
    progress.value = n;
    if (!(await take("ours", length))) break;
    if (!results.wall) await take("theirs", length);
  }
  for (const [n, length] of DECODE_LENGTHS.entries()) {
    progress.value = LENGTHS.length + n;
    if (timed.decode) await take("decode", length);
  }
  const slow = [...results.ours.values(), ...results.theirs.values()].some(({ ms }) => ms === undefined);
  return [
    results.wall ? `At ${count(results.wall)} tokens the stored scores no longer fit.` : "",
    slow ? "Calls that would take seconds here were not timed." : "",
  ].join(" ");
}

export function startBenchmark(adapter: string): void {
  const [notice, progress] = [new Notice("benchmark-notice"), byId<HTMLProgressElement>("benchmark-progress")];
  let engine: Engine<Api> | undefined;
  let results = new Results(adapter);
  results.show();

  async function run(): Promise<void> {
    if (engine) return engine.end();
    engine = new Engine(new Worker(new URL("./worker.ts", import.meta.url), { type: "module" }));
    results = new Results(adapter);
    results.show();
    notice.clear();
    say({ run: "Cancel" });
    progress.hidden = false;
    try {
      say({ "benchmark-status": `Done. ${await measure(engine, results, progress)}` });
    } catch (error) {
      say({ "benchmark-status": error instanceof Cancelled ? "Cancelled." : "Stopped." });
      if (!(error instanceof Cancelled)) notice.show(FAILED, error, run);
    }
    engine.end();
    engine = undefined;
    say({ run: "Run again" });
    progress.hidden = true;
  }

  byId("run").onclick = run;
  byId("copy").onclick = async () => {
    try {
      await navigator.clipboard.writeText(results.markdown());
      say({ copy: "Copied" });
      setTimeout(() => say({ copy: "Copy results" }), 1500);
    } catch (error) {
      byId<HTMLDetailsElement>("results").open = true;
      notice.show(
        { title: "The browser refused to copy", advice: "Select the numbers below, and copy them yourself." },
        error,
      );
    }
  };
}
