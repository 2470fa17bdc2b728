// The controls, and the line of code that they stand for.
import { byId, make, say } from "../dom";
import type { Description, Request } from "./worker";

const input = (id: string): HTMLInputElement => byId(id);

/** A slider's value, if its switch is on. */
function amount(id: string): number | undefined {
  return input(id).checked ? input(`${id}-size`).valueAsNumber : undefined;
}

export function onControls(changed: () => void): void {
  byId("controls").oninput = ({ target }) => {
    // Moving a slider turns its switch on.
    const [name = "", slider] = (target as Element).id.split("-");
    if (slider) input(name).checked = true;
    changed();
  };
}

export function fitControls({ heads, queries, keys }: Description): void {
  input("head").max = String(heads - 1);
  input("window-size").max = String(Math.max(queries, keys) - 1);
}

/** What the controls ask for. It also brings their labels and the code up to date. */
export function readControls({ heads }: Description): Request {
  const [head, causal, reach] = [input("head").valueAsNumber, input("causal").checked, amount("window")];
  const window = reach === undefined ? undefined : { left: reach, right: causal ? undefined : reach };
  // The slopes of the ALiBi paper.
  const slope = input("alibi").checked ? 2 ** ((-8 * (head + 1)) / heads) : undefined;
  const request = { head, options: { causal, window, softcap: amount("softcap") }, slope, sink: amount("sinks") };
  for (const id of ["head", "window-size", "softcap-size", "sinks-size"]) say({ [`${id}-value`]: input(id).value });
  showCall(request);
  return request;
}

function showCall({ options: { causal, window, softcap }, slope, sink }: Request): void {
  const tensors = ["q, k, v", slope !== undefined && "alibi_slopes", sink !== undefined && "sinks"];
  const sides = window && `left: ${window.left}${causal ? "" : `, right: ${window.right}`}`;
  const options = [`causal: ${causal}`, sides && `window: { ${sides} }`, softcap && `softcap: ${softcap}`].filter(
    Boolean,
  );
  byId("call").replaceChildren(
    'import { Device } from "tilefold";\nconst device = await Device.open();\nconst { out } = await device.attention(\n  { ',
    make("b", tensors.filter(Boolean).join(", ")),
    " },\n  { ",
    make("b", options.join(options.join().length > 30 ? ",\n    " : ", ")),
    " },\n);",
  );
}
