// A chart with logarithmic axes.

const BOX = { width: 320, height: 270, left: 54, right: 310, top: 8, bottom: 232 };

export interface Chart {
  lengths: number[];
  /** Each series' points by length, under its CSS class. */
  series: Record<string, Map<number, number>>;
  label: (value: number) => string;
  /** The powers of ten to show while there are no points. */
  empty: [number, number];
  /** The first length at which the three passes do not fit. */
  wall?: number;
}

function node(tag: string, attributes: Record<string, string | number>, ...children: (Node | string)[]): SVGElement {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

export function plot(svg: SVGElement, { lengths, series, label, empty, wall }: Chart): void {
  const { width, height, left, right, top, bottom } = BOX;
  const powers = Object.values(series).flatMap((points) => [...points.values()].map(Math.log10));
  const [low, high] =
    powers.length > 0 ? [Math.floor(Math.min(...powers)), Math.floor(Math.max(...powers)) + 1] : empty;
  const step = (right - left) / lengths.length;
  const x = (length: number): number => left + (lengths.indexOf(length) + 0.5) * step;
  const y = (power: number): number => bottom - ((power - low) / (high - low)) * (bottom - top);
  const text = (x: number, y: number, anchor: string, words: string): SVGElement =>
    node("text", { x, y, "text-anchor": anchor }, words);

  const parts = [text((left + right) / 2, height - 2, "middle", "tokens")];
  for (let power = low; power <= high; power++) {
    parts.push(
      node("line", { x1: left, x2: right, y1: y(power), y2: y(power) }),
      text(left - 6, y(power) + 4, "end", label(10 ** power)),
    );
  }
  for (const length of lengths)
    parts.push(text(x(length), bottom + 17, "middle", length < 1024 ? `${length}` : `${length / 1024}k`));
  if (wall) {
    const edge = x(wall) - step / 2;
    const shade = node("rect", { x: edge, y: top, width: right - edge, height: bottom - top });
    parts.push(
      node(
        "g",
        { class: "wall" },
        shade,
        text(right - 4, bottom - 21, "end", "scores"),
        text(right - 4, bottom - 8, "end", "do not fit"),
      ),
    );
  }
  for (const [name, points] of Object.entries(series)) {
    const dots = [...points].map(([length, value]) => ({ cx: x(length), cy: y(Math.log10(value)), r: 4, value }));
    const line = node("polyline", { points: dots.map(({ cx, cy }) => `${cx},${cy}`).join(" ") });
    parts.push(
      node(
        "g",
        { class: name },
        line,
        ...dots.map(({ value, ...dot }) => node("circle", dot, node("title", {}, label(value)))),
      ),
    );
  }
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  svg.replaceChildren(...parts);
}
