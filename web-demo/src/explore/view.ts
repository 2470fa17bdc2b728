import sampleUrl from "../../../conformance/cases/smollm2-layer11.safetensors?url";
import { byId, onPick, say } from "../dom";
import { Engine } from "../engine";
import { count, size } from "../format";
import { commonTrouble, Notice } from "../notice";
import { fitControls, onControls, readControls } from "./controls";
import { Heatmap } from "./heatmap";
import { tiling } from "./tiles";
import type { Api, Description } from "./worker";

const MOST_BYTES = 256e6;
const FAILED = { title: "Attention could not run", advice: "Try again, or reload the page." };
const NO_SAMPLE = { title: "The sample did not load", advice: "Check your connection, and try again." };
const BAD_FILE =
  "Choose a safetensors file with q, k and v in f16, bf16 or f32, shaped [batch, tokens, heads, head dimension]. If its heads come before its tokens, change the axes beside the file button.";

/** A visitor's file, or else the sample. */
type Source = File | undefined;

async function bytesOf(source: Source): Promise<Blob> {
  if (source && source.size > MOST_BYTES)
    throw new Error(`it has ${size(source.size)}, past this page's ${size(MOST_BYTES)}`);
  if (source) return source;
  const response = await fetch(sampleUrl);
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return response.blob();
}

function caption({ dtype, batch, queries, keys, heads, kvHeads, headDim, ignored }: Description): string {
  const parts = [`${count(queries)} queries × ${count(keys)} keys`, `heads ${heads}/${kvHeads} of ${headDim}`, dtype];
  if (batch > 1) parts.push(`the first of ${batch} sequences`);
  if (ignored.length > 0) parts.push(`not using ${ignored.join(", ")}`);
  return parts.join(" · ");
}

export function startExplore(hasGpu: boolean): void {
  const [panel, axes] = [byId("explore"), byId<HTMLSelectElement>("axes")];
  const [notice, map] = [new Notice("explore-notice"), new Heatmap(byId("map"), byId("cursor"))];
  let engine: Engine<Api> | undefined;
  let shown: { source: Source; description: Description } | undefined;
  let chosen: Source;
  let [toLoad, toDraw] = [true, false];

  function fail(error: unknown, trouble = FAILED): void {
    engine?.end();
    engine = undefined;
    notice.show(trouble, error, () => open(shown?.source));
  }

  async function load(running: Engine<Api>, source: Source): Promise<void> {
    try {
      const blob = await bytesOf(source);
      const description = await running.call((api) =>
        api.load(blob, Boolean(source) && axes.value === "heads", hasGpu),
      );
      shown = { source, description };
      notice.clear();
      fitControls(description);
      say({ source: source?.name ?? "SmolLM2’s real activations", "source-shape": caption(description) });
      byId("use-sample").hidden = !source;
      toDraw = true;
    } catch (error) {
      if (!source || commonTrouble(error)) fail(error, NO_SAMPLE);
      else notice.show({ title: `${source.name} cannot be shown`, advice: BAD_FILE }, error);
    }
  }

  async function draw(running: Engine<Api>, description: Description): Promise<void> {
    const request = readControls(description);
    const { weights, tile, error, checked } = await running.call((api) => api.attend(request));
    const { queries, keys, dtype } = description;
    const tiles = tile && tiling(tile, queries, keys, request.options);
    map.show({ weights, queries, keys, tiles });
    if (!tile || !tiles) return say({ "skipped-note": "needs WebGPU", "error-note": "needs WebGPU" });
    const skipped = tiles.total - tiles.visited;
    const rows = checked < queries ? `, last ${checked} queries` : "";
    say({
      skipped: `${Math.round((100 * skipped) / tiles.total)}%`,
      "skipped-note": `${count(skipped)} of ${count(tiles.total)}, each\u00a0${tile.rows}×${tile.keys}`,
      error: Number.isFinite(error) ? error.toExponential(1) : "–",
      "error-note": Number.isFinite(error) ? `relative, in ${dtype}${rows}` : "the file holds NaN or infinity",
    });
  }

  /** Works off what is wanted. Changes that arrive meanwhile fold into one. */
  async function catchUp(): Promise<void> {
    if (panel.ariaBusy === "true") return;
    panel.ariaBusy = "true";
    while (toLoad || (toDraw && engine && shown)) {
      const running = (engine ??= new Engine(
        new Worker(new URL("./worker.ts", import.meta.url), { type: "module" }),
        fail,
      ));
      const loading = toLoad;
      toLoad = toDraw = false;
      if (loading) await load(running, chosen);
      else if (shown) await draw(running, shown.description).catch(fail);
    }
    panel.ariaBusy = "false";
  }

  function open(source: Source): void {
    [chosen, toLoad, axes.hidden] = [source, true, !source];
    void catchUp();
  }

  onControls(() => {
    if (shown) readControls(shown.description);
    toDraw = true;
    void catchUp();
  });
  onPick("pick-file", "file", ([file]) => file && open(file));
  byId("use-sample").onclick = () => open(undefined);
  axes.onchange = () => open(chosen);
  for (const type of ["dragover", "dragleave", "drop"] as const) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      panel.classList.toggle("dragging", type === "dragover");
      const file = type === "drop" && event.dataTransfer.files[0];
      if (!file) return;
      location.hash = "/explore";
      open(file);
    });
  }
  void catchUp();
}
