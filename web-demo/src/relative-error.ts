/** ‖got − want‖ / ‖want‖. */
export function relativeError(got: Float32Array | Int32Array, want: Float32Array | Int32Array): number {
  let [miss, whole] = [0, 0];
  want.forEach((value, n) => {
    miss += ((got[n] ?? NaN) - value) ** 2;
    whole += value ** 2;
  });
  return miss === 0 ? 0 : Math.sqrt(miss / whole);
}
