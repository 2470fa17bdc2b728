import { short } from "../format";
import type { Tiling } from "./tiles";
import type { Weights } from "./worker";

/** The colours span this many powers of ten below a weight of 1. */
const DECADES = 4;
/** Tiles that are smaller than this many pixels get no outline. */
const OUTLINED = 6;

export interface Picture {
  weights: Weights;
  queries: number;
  keys: number;
  tiles: Tiling | undefined;
}

function scratch(width: number, height: number): CanvasRenderingContext2D {
  return Object.assign(document.createElement("canvas"), { width, height }).getContext(
    "2d",
  ) as CanvasRenderingContext2D;
}

/** One pixel for each weight. */
function colour({ values, rows, columns }: Weights, stops: string[]): HTMLCanvasElement {
  const ramp = scratch(256, 1);
  const gradient = ramp.createLinearGradient(0, 0, 256, 0);
  stops.forEach((stop, n) => gradient.addColorStop(n / (stops.length - 1), stop.trim()));
  ramp.fillStyle = gradient;
  ramp.fillRect(0, 0, 256, 1);
  const palette = new Uint32Array(ramp.getImageData(0, 0, 256, 1).data.buffer);
  const level = (weight: number): number =>
    Math.round(255 * Math.min(1, Math.max(0, 1 + Math.log10(weight) / DECADES)));
  const pixels = Uint32Array.from(values, (weight) => palette[level(weight)] ?? 0);
  const cells = scratch(columns, rows);
  cells.putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), columns), 0, 0);
  return cells.canvas;
}

/** The weights of one head under the kernel's tiles, with a cursor for pointer and keyboard. */
export class Heatmap {
  readonly #canvas: HTMLCanvasElement;
  readonly #readout: HTMLElement;
  #picture: Picture | undefined;
  #cursor: { row: number; column: number } | undefined;

  constructor(canvas: HTMLCanvasElement, readout: HTMLElement) {
    this.#canvas = canvas;
    this.#readout = readout;
    new ResizeObserver(() => this.#draw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#draw());
    canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) => {
      const { weights, queries = 0, keys = 0 } = this.#picture ?? {};
      const [query, key] = [(offsetY / canvas.clientHeight) * queries, (offsetX / canvas.clientWidth) * keys];
      if (weights) this.#point(query / weights.queriesEach, key / weights.keysEach);
    };
    canvas.onkeydown = (event) => {
      const moves: Record<string, [number, number]> = {
        ArrowUp: [-1, 0],
        ArrowDown: [1, 0],
        ArrowLeft: [0, -1],
        ArrowRight: [0, 1],
      };
      const [move, stride, { row = 0, column = 0 }] = [moves[event.key], event.shiftKey ? 10 : 1, { ...this.#cursor }];
      if (!move) return;
      event.preventDefault();
      this.#point(row + move[0] * stride, column + move[1] * stride);
    };
    canvas.onblur = canvas.onmouseleave = () => this.show(this.#picture);
  }

  show(picture: Picture | undefined): void {
    this.#picture = picture;
    this.#cursor = undefined;
    this.#readout.textContent = "";
    this.#draw();
  }

  #point(down: number, across: number): void {
    if (!this.#picture) return;
    const { values, rows, columns, queriesEach, keysEach } = this.#picture.weights;
    const within = (at: number, length: number): number => Math.max(0, Math.min(length - 1, Math.floor(at)));
    const [row, column] = [within(down, rows), within(across, columns)];
    const from = (cell: number, each: number): string => `${cell * each}${each > 1 ? "…" : ""}`;
    const weight = 100 * (values[row * columns + column] ?? 0);
    const share = weight > 0 && weight < 0.01 ? "<0.01" : short(weight);
    this.#readout.textContent = `query ${from(row, queriesEach)}, key ${from(column, keysEach)}: ${share}%`;
    this.#cursor = { row, column };
    this.#draw();
  }

  #draw(): void {
    const side = Math.round(this.#canvas.clientWidth * devicePixelRatio);
    const pen = Object.assign(this.#canvas, { width: side, height: side }).getContext("2d");
    if (!pen || !this.#picture || side === 0) return;
    const { weights, queries, keys, tiles } = this.#picture;
    const theme = (name: string): string => getComputedStyle(this.#canvas).getPropertyValue(name);
    const x = (key: number): number => Math.round((key * side) / keys);
    const y = (query: number): number => Math.round((query * side) / queries);

    pen.imageSmoothingEnabled = false;
    const cells = colour(weights, theme("--ramp").split(","));
    pen.drawImage(cells, 0, 0, x(weights.columns * weights.keysEach), y(weights.rows * weights.queriesEach));

    const [skipped, outlines] = [new Path2D(), new Path2D()];
    for (const { top, bottom, left, right } of tiles?.bands ?? []) {
      skipped.rect(0, y(top), x(left), y(bottom) - y(top));
      skipped.rect(x(right), y(top), side - x(right), y(bottom) - y(top));
      if (!tiles || x(tiles.keysEach) < OUTLINED * devicePixelRatio) continue;
      for (let key = 0; key < keys; key += tiles.keysEach) {
        outlines.rect(x(key) - 0.5, y(top) - 0.5, x(key + tiles.keysEach) - x(key), y(bottom) - y(top));
      }
    }
    pen.save();
    pen.clip(skipped);
    pen.fillStyle = theme("--card");
    pen.fillRect(0, 0, side, side);
    for (let reach = 0; reach < 2 * side; reach += 8 * devicePixelRatio) {
      pen.moveTo(reach, 0);
      pen.lineTo(0, reach);
    }
    Object.assign(pen, { strokeStyle: theme("--hatch"), lineWidth: devicePixelRatio }).stroke();
    pen.restore();
    pen.strokeStyle = theme("--grid");
    pen.stroke(outlines);

    if (!this.#cursor) return;
    const [key, query] = [
      (this.#cursor.column + 0.5) * weights.keysEach,
      (this.#cursor.row + 0.5) * weights.queriesEach,
    ];
    pen.beginPath();
    pen.arc(x(key), y(query), 6 * devicePixelRatio, 0, 2 * Math.PI);
    Object.assign(pen, { strokeStyle: theme("--text"), lineWidth: 1.5 * devicePixelRatio }).stroke();
  }
}
