/** Why a call was refused, or failed. After `Invalid`, `Limit` and `PoolFull`, nothing was written. */
export type ErrorKind =
  "Invalid" | "Limit" | "Unsupported" | "Unavailable" | "BadIndex" | "PoolFull" | "OutOfMemory" | "Device";

/** What every call rejects with. */
export class TilefoldError extends Error {
  override readonly name: string = "TilefoldError";

  constructor(
    readonly kind: ErrorKind,
    message: string,
  ) {
    super(message);
  }
}

/** @internal */
export function invalid(name: string, found: unknown, expected: string): TilefoldError {
  const kind = Object.prototype.toString.call(found).slice("[object ".length, -1);
  return new TilefoldError("Invalid", `\`${name}\`: found ${kind}, expected ${expected}`);
}
