import { invalid, TilefoldError } from "./error.js";
import { load } from "./module.js";
import type { HostTensor, Named } from "./types.js";
import { readEntry } from "./wasm/tilefold_web.js";

type Header = Record<string, { dtype: string; shape: number[]; data_offsets: [number, number] }>;

/** Each tensor's name, dtype, shape and bytes. The browser parses the header: Rust's parser would be 26 kB to download. */
function split(file: Uint8Array): Parameters<typeof readEntry>[] {
  try {
    const start = 8 + Number(new DataView(file.buffer, file.byteOffset, file.length).getBigUint64(0, true));
    if (start > file.length) throw new Error("the header is cut");
    const header = JSON.parse(new TextDecoder().decode(file.subarray(8, start))) as Header;
    delete header.__metadata__;
    return Object.entries(header).map(([name, { dtype, shape, data_offsets: offsets }]) => {
      if (!offsets.every((at) => Number.isInteger(at) && at >= 0)) throw new Error(`bad offsets for ${name}`);
      return [name, String(dtype), shape, file.subarray(start + offsets[0], start + offsets[1])];
    });
  } catch (error) {
    const found = `other data (${(error as Error).message})`;
    throw new TilefoldError("Invalid", `\`file\`: found ${found}, expected a whole safetensors file`);
  }
}

/** The tensors of a safetensors file, whose names have to be roles. */
export async function readSafetensors(file: ArrayBuffer | Uint8Array): Promise<Named<Required<HostTensor>>> {
  if (!(file instanceof ArrayBuffer || file instanceof Uint8Array)) throw invalid("file", file, "its bytes");
  await load();
  const entries = split(file instanceof Uint8Array ? file : new Uint8Array(file));
  return Object.fromEntries(entries.map((entry) => [entry[0], readEntry(...entry)]));
}
