// What every kernel starts with: the shared structs, and its operands with their accessors.
#if matrix
enable f16;
enable wgpu_cooperative_matrix;
diagnostic(off, derivative_uniformity);
#endif
#if shuffles and browser
enable subgroups;
diagnostic(off, subgroup_uniformity);
#endif

#for name, fields in structs
struct {{ name }} { {% for field, type in fields %}{{ field }}: {{ type }}, {% endfor %}}
#endfor
#for name, value in constants
const {{ name }} = {{ value }}u;
#endfor

const THREADS = {{ threads }};
const HEAD_DIM = {{ head_dim }};
const VALUE_DIM = {{ value_dim }};
// Stands in for minus infinity, which WGSL keeps out of arithmetic.
const LOWEST = -3.4028234e38f;
const LOG2_E = 1.442695041f;

@group(0) @binding(0) var<uniform> p: Params;
// Each operand's offset and strides. Offsets count from the binding's start, so they may have wrapped below 0.
@group(0) @binding(1) var<uniform> views: array<vec4<u32>, MOST_OPERANDS>;

// For numbers that are not negative, which spares the handling of signs.
fn div(a: i32, b: i32) -> i32 {
  return i32(u32(a) / u32(b));
}

fn ceil_div(a: i32, b: i32) -> i32 {
  return div(a + b - 1, b);
}

#include "shared/formats.wgsl"

#for operand in operands
#include "shared/operand.wgsl"
#endfor
