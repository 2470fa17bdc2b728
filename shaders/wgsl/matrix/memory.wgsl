// Workgroup memory as the matrix unit sees it, and a lane's place in its subgroup.
//
// WGSL has no access to a matrix's elements, so each subgroup has two scratch areas through which they reach its lanes:
// f32 `outgoing` and f16 `incoming`. Each holds ROWS by STEP elements, with its blocks side by side. Rows are padded so
// that matrix loads and stores meet no bank twice. Metal can load matrices only from arrays of scalars, and elsewhere
// arrays of vectors are faster.
#from "matrix/macros.wgsl" import run_array

const SIDE = {{ matrix }};
const ROWS = {{ rows }};
const STEP = {{ tile.step }};
const KEYS = {{ tile.keys }};
const LANES = {{ lanes }};

alias Left = coop_mat{{ matrix }}x{{ matrix }}<f16, A>;
alias Right = coop_mat{{ matrix }}x{{ matrix }}<f16, B>;
alias Sums = coop_mat{{ matrix }}x{{ matrix }}<f32, C>;

// Array entries in a run of four elements.
const RUN = {{ 4 if scalar_arrays else 1 }};
// The backward pass has two matrices in each scratch area, the second this many runs to the right of the first.
const AREA = ROWS / SIDE * STEP / 4;
const SCRATCH_PITCH = {{ 2 if slices else 1 }} * AREA + 2;

var<private> thread: i32;
var<private> subgroup: i32;
var<private> lane: i32;

{{ run_array("outgoing", "f32", tile.row_groups ~ " * SIDE * SCRATCH_PITCH") }}
{{ run_array("incoming", "f16", tile.row_groups ~ " * SIDE * SCRATCH_PITCH") }}

fn scratch_at(row: i32, run: i32) -> i32 {
  return (subgroup * SIDE + i32(u32(row) % SIDE)) * SCRATCH_PITCH + i32(u32(row) / SIDE) * (STEP / 4) + run;
}

// Block (i, j) of a scratch area.
fn put_sums(i: i32, j: i32, sums: Sums) {
  coopStoreT(sums, &outgoing.entries[scratch_at(i * SIDE, j * SIDE / 4) * RUN], u32(SCRATCH_PITCH * RUN));
}

fn get_sums(i: i32, j: i32) -> Sums {
  return coopLoadT<Sums>(&outgoing.entries[scratch_at(i * SIDE, j * SIDE / 4) * RUN], u32(SCRATCH_PITCH * RUN));
}

fn get_left(i: i32, j: i32) -> Left {
  return coopLoadT<Left>(&incoming.entries[scratch_at(i * SIDE, j * SIDE / 4) * RUN], u32(SCRATCH_PITCH * RUN));
}

// SHARERS lanes share a row of the scratch areas, and each owns OWN_RUNS neighbouring runs of it.
const SHARERS = LANES / ROWS;
const OWN_RUNS = STEP / 4 / SHARERS;

fn own_row() -> i32 {
  return i32(u32(lane) / (SIDE * SHARERS) * SIDE + u32(lane) % SIDE);
}

// The first lane that has a part of a row.
fn lane_of(row: i32) -> u32 {
  return u32(row) / SIDE * (SIDE * SHARERS) + u32(row) % SIDE;
}

// Some rows take each pair of runs backwards, which spreads the lanes' reads and writes over all banks.
fn own_run(n: i32) -> i32 {
  let row = lane & (SIDE - 1);
  let backwards = ((row >> 2u) ^ (row >> 3u)) & 1;
  return i32(u32(lane) / SIDE % SHARERS) * OWN_RUNS + n + select(backwards, -backwards, n % 2 == 1);
}

fn own_at(n: i32) -> i32 {
  return scratch_at(own_row(), own_run(n));
}

// Over the lanes that share a row.
#for name, combined in [("row_max", "max(result, other)"), ("row_sum", "result + other")]
fn {{ name }}(own: f32) -> f32 {
  var result = own;
  #for sharers in [1, 2, 4] if sharers < lanes // rows
  {
    let other = subgroupShuffleXor(result, {{ sharers }}u * SIDE);
    result = {{ combined }};
  }
  #endfor
  return result;
}
#endfor

// Whether to do work that holds subgroup barriers, and that does no harm where it is not wanted.
fn any_lane(wants: bool) -> bool {
  return {{ "true" if software else "subgroupAny(wants)" }};
}

struct Invocation {
  @builtin(workgroup_id) group: vec3<u32>,
  @builtin(local_invocation_index) thread: u32,
  @builtin(subgroup_id) subgroup: u32,
  @builtin(subgroup_invocation_id) lane: u32,
}

fn begin(id: Invocation) -> Item {
  thread = i32(id.thread);
  subgroup = i32(id.subgroup);
  lane = i32(id.lane);
  return load_item(p.first_work + i32(id.group.x), thread);
}
