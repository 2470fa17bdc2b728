// A workgroup array of runs of four elements, with its accessors. It has RUN entries for each run.
#macro run_array(name, type, runs)
struct {{ name }}_Aligned {
  // Matrix loads need 16-byte alignment, which an array of f16 does not have by itself.
  alignment: vec4<u32>,
  entries: array<{{ type if scalar_arrays else "vec4<" ~ type ~ ">" }}, ({{ runs }}) * RUN>,
}

var<workgroup> {{ name }}: {{ name }}_Aligned;

fn {{ name }}_get(at: i32) -> vec4<{{ type }}> {
  return vec4({% for n in range(4 if scalar_arrays else 1) %}{{ name }}.entries[at * RUN + {{ n }}], {% endfor %});
}

fn {{ name }}_put(at: i32, values: vec4<{{ type }}>) {
  #for n in range(4 if scalar_arrays else 1)
  {{ name }}.entries[at * RUN + {{ n }}] = values{{ "[" ~ n ~ "]" if scalar_arrays else "" }};
  #endfor
}
#endmacro

// A loop over matrix blocks. It is unrolled, so that they stay in registers; for a software driver its bound is hidden
// instead, so that the driver does not unroll it either.
#macro repeat(name, count)
#if software
for (var {{ name }} = 0; {{ name }} < {{ count }} + min(p.cut, 0); {{ name }}++) {
{{ caller() }}
}
#else
#for value in range(count)
{
const {{ name }} = {{ value }};
{{ caller() }}
}
#endfor
#endif
#endmacro

// A statement for each block (i, j) of the scratch area, which in this `round` stands for block (i, column) of a matrix
// that is `width` blocks wide.
#macro round_blocks(width, statement)
#call repeat("j", tile.step // matrix)
  let column = min(round * (STEP / SIDE) + j, {{ width - 1 }});
  if (column == round * (STEP / SIDE) + j) {
    #call repeat("i", rows // matrix)
    {{ statement }}
    #endcall
  }
#endcall
#endmacro

// A function that loads the subgroup's rows of `tensor` into `held`, through the scratch area, STEP columns a round.
#macro loader(name, held, tensor, dim, depth, peak, gain)
fn {{ name }}(item: Item) {
  const CHUNKS = STEP / 8;
  #set turns, rounds = rows * tile.step // 8 // lanes, (depth * matrix + tile.step - 1) // tile.step
  var chunks: array<array<vec4<u32>, {{ turns }}>, {{ rounds }}>;
  var gains: array<f32, {{ turns }}>;
  #call repeat("turn", turns)
    let r = subgroup * ROWS + div(lane + turn * LANES, CHUNKS);
    let row = {{ tensor }}_row(item.sequence, item.token + row_of(item, r).step, row_of(item, r).head);
    gains[turn] = {{ gain }};
    #call repeat("round", rounds)
      chunks[round][turn] = {{ tensor }}_fetch(row, round * STEP + (lane & (CHUNKS - 1)) * 8, {{ dim }});
    #endcall
  #endcall
  #call repeat("round", rounds)
    #call repeat("turn", turns)
      let at = scratch_at(div(lane + turn * LANES, CHUNKS), (lane & (CHUNKS - 1)) * 2);
      incoming_put(at, {{ tensor }}_as_f16(chunks[round][turn], 0, gains[turn], &{{ peak }}));
      incoming_put(at + 1, {{ tensor }}_as_f16(chunks[round][turn], 1, gains[turn], &{{ peak }}));
    #endcall
    subgroupBarrier();
    {{ round_blocks(depth, held ~ "[i][column] = get_left(i, j);") }}
    subgroupBarrier();
  #endcall
}
#endmacro

// A function that multiplies `held` by a step's keys or values into an outgoing area, and its two halves.
#macro multiplier(name, held, side, depth)
fn {{ name }}_ahead(step: i32) {
  #call repeat("n", tile.step // matrix)
    #for i in range(rows // matrix)
    products[{{ i }}][n] = Sums();
    #endfor
    #call repeat("j", depth)
      let block = {{ side }}_block_transposed(step, n, j);
      #for i in range(rows // matrix)
      products[{{ i }}][n] = coopMultiplyAdd({{ held }}[{{ i }}][j], block, products[{{ i }}][n]);
      #endfor
    #endcall
  #endcall
}

fn {{ name }}_send(area: i32) {
  #call repeat("n", tile.step // matrix)
    #for i in range(rows // matrix)
    put_sums({{ i }}, area * (AREA * 4 / SIDE) + n, products[{{ i }}][n]);
    #endfor
  #endcall
}

fn {{ name }}(step: i32, area: i32) {
  {{ name }}_ahead(step);
  {{ name }}_send(area);
}
#endmacro

// A function that adds an incoming area times a step's keys or values to `sums`, whose block j is their block `column`.
#macro adder(name, sums, side, width, column, area)
fn {{ name }}(step: i32) {
  #call repeat("n", tile.step // matrix)
    #for i in range(rows // matrix)
    let weights_{{ i }} = get_left({{ i }}, {{ area }} * (AREA * 4 / SIDE) + n);
    #endfor
    #call repeat("j", width)
      let block = {{ side }}_block(step, n, {{ column }});
      #for i in range(rows // matrix)
      {{ sums }}[{{ i }}][j] = coopMultiplyAdd(weights_{{ i }}, block, {{ sums }}[{{ i }}][j]);
      #endfor
    #endcall
  #endcall
}
#endmacro
