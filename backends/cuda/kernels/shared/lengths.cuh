// Reading one sequence's lengths, which may hold anything.
#pragma once
#include "shared/mask.cuh"
#include "shared/view.cuh"

constexpr u32 NO_FAULT = ~0u;

struct Lengths {
  View cu_q, cu_k, cached, rows, pads, prefixes;

  // The boundaries of the keys, or of the new tokens.
  DEVICE const View& key_boundaries() const { return cu_k ? cu_k : cu_q; }
  DEVICE int key_total(const Params& p) const { return cached ? p.new_tokens : p.keys; }

  // Fills in a record's keys and position, given its rows of `q` and `k`. Returns the tensor at fault, if any.
  DEVICE u32 describe(const Params& p, Record& record, int queries, Interval keys) const {
    const int b = record.sequence, count = keys.end - keys.begin;
    if (cached) {
      record.cached = cached.at(b);
      record.key_batch = rows ? rows.at(b) : b;
      record.key_begin = pads ? pads.at(b) : 0;
      const int turned = max(count, p.rotary_advances ? queries : 1);
      const int most = min(min(p.keys, p.covered_keys) - count, p.rotary_positions - turned);
      if (record.cached < 0 || record.cached > most) return IN_CACHE_SEQLENS;
      if (u32(record.key_batch) >= p.cache_rows) return IN_CACHE_BATCH_IDX;
      if (u32(record.key_begin) > record.cached) return IN_CACHE_LEFTPAD;
    } else {
      record.key_batch = p.packed ? 0 : b;
      record.key_origin = keys.begin;
      if (count > p.covered_keys) return TRANSPOSED ? IN_CU_SEQLENS_Q : IN_CU_SEQLENS_K;
    }
    if (queries > p.covered_queries) return TRANSPOSED ? IN_CU_SEQLENS_K : IN_CU_SEQLENS_Q;
    if (CHUNKED || PREFIXED) {
      const int prefix = prefixes ? prefixes.at(b) : 0;
      if (prefix < 0) return IN_PREFIX_LENS;
      record.flags = min(u32(record.key_begin) + prefix, ~0u >> ANCHOR_SHIFT) << ANCHOR_SHIFT;
    }
    record.key_end = record.cached + count;
    record.position = p.shift + (p.bottom_right ? record.key_end - queries : record.key_begin);
    return NO_FAULT;
  }
};
