import { TilefoldError } from "./error.js";
import init from "./wasm/tilefold_web.js";

/** The WebAssembly module, or where to fetch it. */
export type WasmSource = string | URL | Response | BufferSource | WebAssembly.Module;

let loading: Promise<unknown> | undefined;

/**
 * Loads the WebAssembly module, once. Other calls do this for you, from beside the package's own files. Call it first
 * only to name another source.
 */
export async function load(source?: WasmSource): Promise<void> {
  loading ??= init(source && { module_or_path: source }).catch((cause: unknown) => {
    loading = undefined;
    throw new TilefoldError("Unavailable", `tilefold's WebAssembly module could not be loaded: ${String(cause)}`);
  });
  await loading;
}
