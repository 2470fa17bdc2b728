// Moves rows into or out of a cache, with rotary embedding where there are tables. New keys may bring their
// values along.
#include "shared/quantised.cuh"
#include "shared/rows.cuh"
#include "shared/status.cuh"

// Writes four elements of a row, divided by the head's scale into an 8-bit cache.
DEVICE void put(const View& sink, char* row, int column, float4 v, const View& scales, int sequence, int head) {
  if (!QUANTISED) return sink.store4(row, column, VALUE_DIM, v);
  const float scale = scales ? *scales.row<float>(sequence, 0, head) : 1.f;
  const u32 word = quantise(v.x / scale) | quantise(v.y / scale) << 8 | quantise(v.z / scale) << 16 | quantise(v.w / scale) << 24;
  if (ALIGNED) *reinterpret_cast<u32*>(row + column) = word;
  for (int n = 0; !ALIGNED && n < min(VALUE_DIM - column, 4); n++) row[column + n] = word >> 8 * n;
}

KERNEL(HELPER_THREADS)
run(const Params p, const View source, const View sink, const View cos, const View sin, const View records,
    const View pages, const View status, const View values, const View value_sink, const View scale,
    const View value_scale) {
  await_stream();
  const Quad quad(p);
  if (!quad.live) return;
  const char* from = quad.in(source);
  // The batch and the token that the row goes to.
  int2 to = {quad.batch, quad.token};
  int position = 0, sequence = 0;

  if (PLACE_APPEND || PLACE_ROTATE) {
    const auto start = PLACE_APPEND ? &Record::new_token : &Record::token;
    const Record& record = record_of(p, records, quad, start);
    // Padding, like a bad sequence, has no keys.
    if (record.key_end == 0) return;
    sequence = record.sequence;
    position = record.cached + (PLACE_APPEND || p.rotary_advances ? quad.token - record.*start : 0);
    if (PLACE_APPEND && p.page_size) {
      const int page = pages.at(i64(record.sequence) * p.table_width + position / p.page_size);
      to = {page, position % p.page_size};
    } else if (PLACE_APPEND) {
      to = {record.key_batch, position};
    }
  } else if (PLACE_SLOTS) {
    const int slot = pages.at(quad.token);
    if (slot == -1) return;
    if (u32(slot) / p.page_size >= p.pool || slot < 0) return report(status, IN_SLOT_MAPPING, quad.token);
    to = {slot / p.page_size, slot % p.page_size};
  } else {
    const int pair = quad.token / p.page_size, *copy = pages.row<int>(pair, 0, 0);
    if (max(u32(copy[0]), u32(copy[1])) >= p.pool) return report(status, IN_PAGE_COPIES, pair);
    if (PLACE_GATHER) from = source.row(copy[0], quad.token % p.page_size, quad.head);
    else to = {copy[1], quad.token % p.page_size};
    if (QUANTISED) {
      for (int e = quad.column; e < min(quad.column + 4, VALUE_DIM); e++) sink.row(to.x, to.y, quad.head)[e] = from[e];
      return;
    }
  }

  const float4 loaded = source.load4(from, quad.column, VALUE_DIM);
  const float4 value = values ? values.load4(quad.in(values), quad.column, VALUE_DIM) : float4{};
  float x[] = {loaded.x, loaded.y, loaded.z, loaded.w};
  UNROLL for (int n = 0; n < 4; n++) {
    const int e = quad.column + n;
    if (!cos || e >= 2 * p.rotary_pairs) continue;
    const bool second = p.rotary_interleaved ? e % 2 : e >= p.rotary_pairs;
    const int pair = p.rotary_interleaved ? e / 2 : e - second * p.rotary_pairs;
    const int partner = p.rotary_interleaved ? e ^ 1 : pair + !second * p.rotary_pairs;
    const float turned = source.load(from, partner) * sin.load(sin.row(position, 0, 0), pair);
    x[n] = x[n] * cos.load(cos.row(position, 0, 0), pair) + (second ? turned : -turned);
  }
  put(sink, sink.row(to.x, to.y, quad.head), quad.column, {x[0], x[1], x[2], x[3]}, scale, sequence, quad.head);
  if (values) put(value_sink, value_sink.row(to.x, to.y, quad.head), quad.column, value, value_scale, sequence, quad.head);
}
