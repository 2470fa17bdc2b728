export { Device, type Gradients, type Input, type Output } from "./device.js";
export { type ErrorKind, TilefoldError } from "./error.js";
export { readSafetensors } from "./files.js";
export { load, type WasmSource } from "./module.js";
export { PagePool, type Sequence } from "./pages.js";
export { Plan } from "./plan.js";
export { Tensor } from "./tensor.js";
export type * from "./types.js";
