/** A number with at most three significant digits. */
export function short(value: number): string {
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

export function count(value: number): string {
  return value.toLocaleString("en");
}

export function duration(ms: number): string {
  if (ms < 1) return `${short(ms * 1e3)} µs`;
  return ms < 1e3 ? `${short(ms)} ms` : `${short(ms / 1e3)} s`;
}

export function size(bytes: number): string {
  if (bytes < 1e6) return `${short(bytes / 1e3)} kB`;
  return bytes < 1e9 ? `${short(bytes / 1e6)} MB` : `${short(bytes / 1e9)} GB`;
}
