// Attention on cooperative matrices.
//
// Each subgroup keeps its rows of Q and O in matrix registers. Tiles of keys and values, last first, are fetched into
// registers during the arithmetic and staged in workgroup memory. Scores pass through the subgroup's scratch area to
// the lane that owns their row, and come back as f16 weights.
//
// The matrix unit takes only f16, to which bf16 converts exactly over f16's normal range. A tile whose numbers stray far
// enough from that to matter is declined, and the core kernel redoes it.
#include "shared/prelude.wgsl"
#include "shared/item.wgsl"
#include "shared/keys.wgsl"
#include "shared/results.wgsl"
#include "shared/softmax.wgsl"
#include "matrix/memory.wgsl"
#from "matrix/macros.wgsl" import repeat, run_array

#set blocks, key_blocks = rows // matrix, tile.keys // matrix
#set depth, width = (head_dim + matrix - 1) // matrix, (value_dim + matrix - 1) // matrix
#set own_runs = tile.keys // 4 // (lanes // rows)
#set exits = (tile.step - 1) // 2 % 2
#set bf16 = dtype == "bf16"
// With SLACK, this puts the largest weights at the top of f16's range.
const LIFT = 7.0;

var<private> queries: array<array<Left, {{ depth }}>, {{ blocks }}>;
var<private> sums: array<array<Sums, {{ width }}>, {{ blocks }}>;
// The largest magnitudes that this thread has converted: among queries and keys, and among values.
var<private> key_peak: vec2<f16>;
var<private> value_peak: vec2<f16>;
// The last even and odd tiles at which some row had to be rescaled, and whether the item is declined. Threads that
// write one of them together write the same value.
var<workgroup> notes: array<i32, 4>;
const DECLINED = 2;

fn to_f16(bits: vec2<u32>, peak: ptr<private, vec2<f16>>) -> vec4<f16> {
  #if bf16
  #if (tile.step - 1) // 8 % 2
  let values = bitcast<vec4<f16>>(vec2(pack_f16(unpack_bf16(bits.x)), pack_f16(unpack_bf16(bits.y))));
  #else
  let values = vec4<f16>(vec4(unpack_bf16(bits.x), unpack_bf16(bits.y)));
  #endif
  *peak = max(*peak, max(abs(values.xy), abs(values.zw)));
  return values;
  #else
  return bitcast<vec4<f16>>(bits);
  #endif
}

#for side, chunks in [("key", depth * matrix // 8), ("value", width * matrix // 8)]
#set turns = (tile.keys * chunks + threads - 1) // threads
const {{ side | upper }}_PITCH = {{ 2 * (chunks + 1 - chunks % 2) }};
{{ run_array(side ~ "_tiles", "f16", tile.stages ~ " * KEYS * " ~ side | upper ~ "_PITCH") }}
var<private> next_{{ side }}s: array<vec4<u32>, {{ turns }}>;

fn fetch_{{ side }}s(item: Item, keys: Interval, tile: i32) {
  #call repeat("turn", turns)
    let chunk = u32(thread + turn * THREADS);
    let place = place_of(item, keys, tile * KEYS + i32(chunk / {{ chunks }}u));
    next_{{ side }}s[turn] = fetch_{{ side }}(item, place, i32(chunk % {{ chunks }}u) * 8);
  #endcall
}

fn stage_{{ side }}s(stage: i32) {
  #call repeat("turn", turns)
    let chunk = u32(thread + turn * THREADS);
    if ((turn + 1) * THREADS <= KEYS * {{ chunks }} || chunk < KEYS * {{ chunks }}) {
      let at = (stage * KEYS + i32(chunk / {{ chunks }}u)) * {{ side | upper }}_PITCH + i32(chunk % {{ chunks }}u) * 2;
      {{ side }}_tiles_put(at, to_f16(next_{{ side }}s[turn].xy, &{{ side }}_peak));
      {{ side }}_tiles_put(at + 1, to_f16(next_{{ side }}s[turn].zw, &{{ side }}_peak));
    }
  #endcall
}

// The block of keys n and elements j; transposed for keys.
fn {{ side }}_block(stage: i32, n: i32, j: i32) -> Right {
  let at = (stage * KEYS + n * SIDE) * {{ side | upper }}_PITCH + j * SIDE / 4;
  return coopLoad{{ "T" if side == "value" else "" }}<Right>(&{{ side }}_tiles.entries[at * RUN], u32({{ side | upper }}_PITCH * RUN));
}
#endfor

// A statement for each block (i, j) of the scratch area, which in this round stands for block (i, column) of a wider matrix.
#macro round_blocks(width, statement)
#call repeat("j", key_blocks)
  let column = min(round * {{ key_blocks }} + j, {{ width - 1 }});
  if (column == round * {{ key_blocks }} + j) {
    #call repeat("i", blocks)
    {{ statement }}
    #endcall
  }
#endcall
#endmacro

// Q enters through the scratch area, KEYS columns at a time.
fn load_queries(item: Item) {
  const CHUNKS = KEYS / 8;
  #set turns, rounds = rows * tile.keys // 8 // lanes, (depth + key_blocks - 1) // key_blocks
  var chunks: array<array<vec4<u32>, {{ turns }}>, {{ rounds }}>;
  #call repeat("turn", turns)
    let row = row_of(item, subgroup * ROWS + (lane + turn * LANES) / CHUNKS);
    #call repeat("round", rounds)
      chunks[round][turn] = q_fetch(q_row(item.sequence, item.token + row.step, row.head), round * KEYS + lane % CHUNKS * 8, HEAD_DIM);
    #endcall
  #endcall
  #call repeat("round", rounds)
    #call repeat("turn", turns)
      let at = incoming_at((lane + turn * LANES) / CHUNKS, lane % CHUNKS * 2);
      incoming_put(at, to_f16(chunks[round][turn].xy, &key_peak));
      incoming_put(at + 1, to_f16(chunks[round][turn].zw, &key_peak));
    #endcall
    subgroupBarrier();
    {{ round_blocks(depth, "queries[i][column] = get_left(i, j);") }}
    subgroupBarrier();
  #endcall
}

fn multiply_keys(stage: i32) {
  #call repeat("n", key_blocks)
    var products = array({{ "Sums(), " * blocks }});
    #call repeat("j", depth)
      let block = key_block(stage, n, j);
      #for i in range(blocks)
      products[{{ i }}] = coopMultiplyAdd(queries[{{ i }}][j], block, products[{{ i }}]);
      #endfor
    #endcall
    #for i in range(blocks)
    put_sums({{ i }}, n, products[{{ i }}]);
    #endfor
  #endcall
  subgroupBarrier();
}

// O passes through the scratch area KEYS columns at a time.
#set rounds = (width + key_blocks - 1) // key_blocks

fn rescale(factor: f32) {
  #call repeat("round", rounds)
    subgroupBarrier();
    {{ round_blocks(width, "put_sums(i, j, sums[i][column]);") }}
    subgroupBarrier();
    #for n in range(own_runs)
    outgoing_put(outgoing_at(own_row(), own_run({{ n }})), own_sums({{ n }}) * factor);
    #endfor
    subgroupBarrier();
    {{ round_blocks(width, "sums[i][column] = get_sums(i, j);") }}
  #endcall
}

// Turns the outgoing products into incoming weights, and returns what the own row of O has to be multiplied by.
fn weigh_tile(item: Item, keys: Interval, query: Query, state: ptr<function, State>, first_key: i32, masked: bool) -> f32 {
  #for n in range(own_runs)
  let first_{{ n }} = first_key + own_run({{ n }}) * 4;
  var scores_{{ n }} = score(query, own_sums({{ n }}), first_{{ n }});
  #endfor
  if (masked) {
    #for n in range(own_runs)
    scores_{{ n }} = select(vec4(LOWEST), scores_{{ n }}, sees(item, keys, query.keys, first_{{ n }}));
    #endfor
  }
  let shrink = raise(state, row_max(largest({% for n in range(1, own_runs) %}max(scores_{{ n }}, {% endfor %}scores_0{{ ")" * (own_runs - 1) }})));
  // A row that has seen nothing yet has masked scores that equal its top.
  let lift = select(LIFT, LOWEST, (*state).top == LOWEST);
  var added = vec4(0.0);
  #for n in range(own_runs)
  let weights_{{ n }} = weigh(*state, scores_{{ n }}, lift);
  added {{ "+=" if n else "=" }} weights_{{ n }};
  incoming_put(incoming_at(own_row(), own_run({{ n }})), vec4<f16>(drop_out(query, weights_{{ n }}, first_{{ n }})));
  #endfor
  (*state).sum += total(added);
  return shrink;
}

fn add_values(stage: i32) {
  #call repeat("n", key_blocks)
    #for i in range(blocks)
    let weights_{{ i }} = get_left({{ i }}, n);
    #endfor
    #call repeat("j", width)
      let block = value_block(stage, n, j);
      #for i in range(blocks)
      sums[{{ i }}][j] = coopMultiplyAdd(weights_{{ i }}, block, sums[{{ i }}][j]);
      #endfor
    #endcall
  #endcall
}

// Finishes a tile whose weights are ready, and moves the next keys and values along.
fn advance(item: Item, keys: Interval, tile: i32) {
  add_values(stage_of(tile));
  #if tile.stages == 2
  stage_keys(stage_of(tile));
  fetch_keys(item, keys, tile - 3);
  #else
  stage_keys(0);
  fetch_keys(item, keys, tile - 2);
  #endif
  fetch_values(item, keys, tile - 1);
}

fn stage_of(tile: i32) -> i32 {
  return tile & {{ tile.stages - 1 }};
}

// Every branch here is taken by the whole workgroup, and the loop that holds the products has none that changes O.
// Otherwise NVIDIA's compiler copies O from register to register, which halves the speed.
fn attend(item: Item, keys: Interval) -> State {
  let by_all = seen(keys, position_of(item, item.rows - 1), item.position);
  let query = query_of(item, keys, subgroup * ROWS + own_row());
  var tile = (keys.end - 1) / KEYS;
  var state = EMPTY;
  fetch_keys(item, keys, tile);
  fetch_values(item, keys, tile);
  notes[0] = -1;
  notes[1] = -1;
  load_queries(item);
  stage_keys(stage_of(tile));
  fetch_keys(item, keys, tile - 1);
  #if tile.stages == 2
  stage_keys(stage_of(tile - 1));
  fetch_keys(item, keys, tile - 2);
  workgroupBarrier();
  #endif
  let first_tile = keys.begin / KEYS;
  var shrink = 1.0;
  #if exits
  loop {
  #endif
    loop {
      #if tile.stages == 1
      workgroupBarrier();
      #endif
      multiply_keys(stage_of(tile));
      stage_values(stage_of(tile));
      let masked = {{ "true" if partial_pool else "by_all.begin > tile * KEYS || by_all.end < (tile + 1) * KEYS" }};
      shrink = weigh_tile(item, keys, query, &state, tile * KEYS, masked);
      if (shrink != 1.0) {
        notes[tile & 1] = tile;
      }
      workgroupBarrier();
      #if exits
      if ({{ "subgroupBroadcastFirst(notes[tile & 1])" if (tile.step - 1) // 4 % 2 else "notes[tile & 1]" }} == tile) {
        break;
      }
      #else
      if ({{ "subgroupBroadcastFirst(notes[tile & 1])" if (tile.step - 1) // 4 % 2 else "notes[tile & 1]" }} == tile) {
        rescale(shrink);
      }
      #endif
      advance(item, keys, tile);
      tile--;
      if (tile < first_tile) {
        break;
      }
    }
  #if exits
    if (tile < first_tile) {
      break;
    }
    rescale(shrink);
    advance(item, keys, tile);
    tile--;
    if (tile < first_tile) {
      break;
    }
  }
  #endif
  return State(state.top, row_sum(state.sum));
}

// Writes the subgroup's rows, whose lanes hold their factors. Returns the own row's largest magnitude before that.
fn store_rows(item: Item, factor: f32) -> f32 {
  const RUNS = KEYS / 4;
  var peak = vec4(0.0);
  #set turns = rows * tile.keys // 4 // lanes
  #for turn in range(turns)
  let r_{{ turn }} = (lane + {{ turn }} * LANES) / RUNS;
  let factor_{{ turn }} = subgroupShuffle(factor, u32(r_{{ turn }}));
  let row_{{ turn }} = destination(item, subgroup * ROWS + r_{{ turn }});
  #endfor
  #call repeat("round", rounds)
    subgroupBarrier();
    {{ round_blocks(width, "put_sums(i, j, sums[i][column]);") }}
    subgroupBarrier();
    #for turn in range(turns)
    if (subgroup * ROWS + r_{{ turn }} < item.rows) {
      let run = (lane + {{ turn }} * LANES) % RUNS;
      deliver(item, row_{{ turn }}, round * KEYS + run * 4, outgoing_get(outgoing_at(r_{{ turn }}, run)) * factor_{{ turn }});
    }
    #endfor
    #for n in range(own_runs) if bf16
    if (round * KEYS + own_run({{ n }}) * 4 < VALUE_DIM) {
      peak = max(peak, abs(own_sums({{ n }})));
    }
    #endfor
  #endcall
  return row_max(largest(peak));
}

@compute @workgroup_size(THREADS)
fn main(id: Invocation) {
  let item = begin(id);
  var exact = true;
  #if bf16
  notes[DECLINED] = 0;
  workgroupBarrier();
  #endif
  if (item.rows > 0) {
    let keys = item_keys(item);
    var state = EMPTY;
    if (!is_empty(keys)) {
      state = attend(item, keys);
    }
    let normalise = reciprocal(state.sum);
    state.sum *= exp2(-LIFT);
    let peak = store_rows(item, normalise * deliver_state(item, subgroup * ROWS + own_row(), state, lane < ROWS));
    // Converting moves an element by at most 2^-25, which must be small beside the row's output.
    exact = state.sum == 0.0 || peak * normalise >= 0x1p-12;
  }
  #if bf16
  // Those moves must also add up to little in a score, and no large value may make up for a weight that underflowed.
  let peaks = vec2<f32>(max(vec2(key_peak.x, value_peak.x), vec2(key_peak.y, value_peak.y)));
  if (!exact || peaks.x > 0x1p15 || peaks.x * abs(p.scale) * HEAD_DIM > 0x1p14 || peaks.y > 0x1p10) {
    notes[DECLINED] = 1;
  }
  workgroupBarrier();
  if (thread == 0) {
    workspace[p.flags_at + id.group.x] = vec4(u32(notes[DECLINED]));
  }
  #endif
}
