// A team is the LANES threads that share ROWS rows, each holding every LANES-th run of four elements.
//
// A thread keeps the team's row `s ^ (lane % ROWS)` in its slot s, and owns the row in slot 0: it gets that row's
// complete products, and hands its weights back. That way no thread has to pick among its registers.
// Neighbouring threads belong to different teams (PAIRED of them), which halves the cost of their shared reads.

const ROWS = {{ rows }};
const KEYS = {{ tile.keys }};
const LANES = {{ lanes }};
const PAIRED = {{ paired }};

alias Slots = array<vec4<f32>, ROWS>;

var<private> thread: i32;

fn lane() -> i32 {
  return i32(u32(thread) / PAIRED % LANES);
}

fn team() -> i32 {
  return i32(u32(thread) / (PAIRED * LANES) * PAIRED + u32(thread) % PAIRED);
}

// The tile's row in slot s.
fn slot_row(s: i32) -> i32 {
  return i32(u32(team()) % {{ tile.row_groups }}) * ROWS + (s ^ (lane() & (ROWS - 1)));
}

// The first column of a lane's run n.
fn column_of(lane: i32, n: i32) -> i32 {
  return ((div(n, {{ joined }}) * LANES + lane) * {{ joined }} + (n & {{ joined - 1 }})) * 4;
}

fn run_column(n: i32) -> i32 {
  return column_of(lane(), n);
}

#if not shuffles or not staged
var<workgroup> inbox: array<vec4<f32>, ROWS * THREADS>;
#endif
#if not shuffles
var<workgroup> outbox: array<vec4<f32>, THREADS>;
var<workgroup> factors: array<f32, THREADS>;
#endif

// The sum over the team of its threads' terms for the own row.
fn gather_own(terms: Slots) -> vec4<f32> {
  #if shuffles
  var sums = terms;
  #for reach in [4, 2, 1] if reach < rows
  #for s in range(reach)
  sums[{{ s }}] += subgroupShuffleXor(sums[{{ s + reach }}], {{ reach * paired }}u);
  #endfor
  #endfor
  #for reach in [1, 2, 4, 8, 16, 32] if rows <= reach < lanes
  sums[0] += subgroupShuffleXor(sums[0], {{ reach * paired }}u);
  #endfor
  return sums[0];
  #else
  #for s in range(rows)
  inbox[{{ s }} * THREADS + thread] = terms[{{ s }}];
  #endfor
  workgroupBarrier();
  return terms[0]{% for x in range(1, lanes) %} + inbox[{{ x % rows }} * THREADS + (thread ^ {{ x * paired }})]{% endfor %};
  #endif
}

struct Spread {
  values: Slots,
  factors: array<f32, ROWS>,
}

// Every slot's values and factor, from the threads that own them. Calls of this and `gather_own` have to alternate.
fn spread_own(values: vec4<f32>, factor: f32) -> Spread {
  var all = Spread();
  all.values[0] = values;
  all.factors[0] = factor;
  #if not shuffles
  outbox[thread] = values;
  factors[thread] = factor;
  workgroupBarrier();
  #endif
  #for s in range(1, rows)
  #if shuffles
  all.values[{{ s }}] = subgroupShuffleXor(values, {{ s * paired }}u);
  all.factors[{{ s }}] = subgroupShuffleXor(factor, {{ s * paired }}u);
  #else
  all.values[{{ s }}] = outbox[thread ^ {{ s * paired }}];
  all.factors[{{ s }}] = factors[thread ^ {{ s * paired }}];
  #endif
  #endfor
  return all;
}

fn add_dot(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
  return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// The workgroup's id stays out of this: to Chrome, one member that varies makes the whole struct non-uniform.
struct Invocation {
  #if shuffles
  @builtin(subgroup_id) subgroup: u32,
  @builtin(subgroup_size) width: u32,
  @builtin(subgroup_invocation_id) index: u32,
  #else
  @builtin(local_invocation_index) index: u32,
  #endif
}

#if redo
var<workgroup> declined: u32;
#endif

// Sets `thread`, and returns this workgroup's item. One without rows has nothing to do.
fn begin(group: i32, id: Invocation) -> Item {
  thread = i32({{ "id.subgroup * id.width + " if shuffles else "" }}id.index);
  #if redo
  // The tiles to redo may be larger than this kernel's.
  const TILE_ROWS = {{ tile.row_groups }} * ROWS;
  let repeats = ceil_div(p.tile_rows, TILE_ROWS);
  let work = div(group, repeats);
  if (thread == 0) {
    declined = workspace[p.flags_at + u32(work)].x;
  }
  if (workgroupUniformLoad(&declined) == 0u) {
    return Item();
  }
  let first = (group - work * repeats) * TILE_ROWS;
  return with_rows(load_item(p.first_work + work, thread), Interval(first, first + TILE_ROWS));
  #else
  return load_item(p.first_work + group, thread);
  #endif
}
