// Workgroup memory as the matrix unit sees it, and a subgroup's place in the workgroup.
//
// f16 rows are chunks of eight elements, an odd number apart so that a matrix load meets no bank twice. Each subgroup
// has two scratch areas, through which matrix elements reach its lanes: f32 `outgoing`, and f16 `incoming`.
// Metal can load matrices only from arrays of scalars, and elsewhere arrays of vectors are faster.

const SIDE = {{ matrix }};
const ROWS = {{ rows }};
const KEYS = {{ tile.keys }};
const LANES = {{ lanes }};
const SUBGROUPS = {{ tile.row_groups }};

alias Left = coop_mat{{ matrix }}x{{ matrix }}<f16, A>;
alias Right = coop_mat{{ matrix }}x{{ matrix }}<f16, B>;
alias Sums = coop_mat{{ matrix }}x{{ matrix }}<f32, C>;

// Array entries in a run of four elements.
const RUN = {{ 4 if scalar_arrays else 1 }};
// Runs in a row of the scratch areas.
const SUMS_PITCH = KEYS / 4 + {{ 1 if tile.step % 2 == 0 else 2 }};
const LEFT_PITCH = KEYS / 4 + 2;

var<private> thread: i32;
var<private> subgroup: i32;
var<private> lane: i32;

#from "matrix/macros.wgsl" import run_array
{{ run_array("outgoing", "f32", "SUBGROUPS * ROWS * SUMS_PITCH") }}
{{ run_array("incoming", "f16", "SUBGROUPS * ROWS * LEFT_PITCH") }}

fn outgoing_at(row: i32, run: i32) -> i32 {
  return (subgroup * ROWS + row) * SUMS_PITCH + run;
}

fn incoming_at(row: i32, run: i32) -> i32 {
  return (subgroup * ROWS + row) * LEFT_PITCH + run;
}

// Block (i, j) of a scratch area.
fn put_sums(i: i32, j: i32, sums: Sums) {
  coopStoreT(sums, &outgoing.entries[outgoing_at(i * SIDE, j * SIDE / 4) * RUN], u32(SUMS_PITCH * RUN));
}

fn get_sums(i: i32, j: i32) -> Sums {
  return coopLoadT<Sums>(&outgoing.entries[outgoing_at(i * SIDE, j * SIDE / 4) * RUN], u32(SUMS_PITCH * RUN));
}

fn get_left(i: i32, j: i32) -> Left {
  return coopLoadT<Left>(&incoming.entries[incoming_at(i * SIDE, j * SIDE / 4) * RUN], u32(LEFT_PITCH * RUN));
}

// A lane owns OWN_RUNS neighbouring runs of one row of the scratch areas.
const OWN_RUNS = KEYS / 4 / (LANES / ROWS);

fn own_row() -> i32 {
  return lane % ROWS;
}

// Some rows take each pair of runs backwards, which spreads the lanes' reads and writes over all banks.
fn own_run(n: i32) -> i32 {
  let backwards = {{ "0" if tile.step % 2 == 0 else "((own_row() >> 2u) ^ (own_row() >> 3u)) & 1" }};
  return lane / ROWS * OWN_RUNS + n + select(backwards, -backwards, n % 2 == 1);
}

fn own_sums(n: i32) -> vec4<f32> {
  return outgoing_get(outgoing_at(own_row(), own_run(n)));
}

// Over the lanes that share a row.
#for name, combined in [("row_max", "max(result, other)"), ("row_sum", "result + other")]
fn {{ name }}(own: f32) -> f32 {
  var result = own;
  #for reach in [8, 16, 32] if rows <= reach < lanes
  {
    let other = subgroupShuffleXor(result, {{ reach }}u);
    result = {{ combined }};
  }
  #endfor
  return result;
}
#endfor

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
