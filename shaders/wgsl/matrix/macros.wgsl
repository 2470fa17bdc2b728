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
