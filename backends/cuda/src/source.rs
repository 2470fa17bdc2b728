//! The kernels' text, and the constants that specialise it.

use std::fmt::Write;
use std::ops::Range;
use std::sync::LazyLock;

use tilefold_core::DType;
use tilefold_core::plan::{self, HELPER_THREADS, Kernel, Launch, Pattern, Placement, Variant};

use crate::tiles::{Job, hopper, mma};

macro_rules! files {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("../kernels/", $name))),)*] };
}

const WRITTEN: &[(&str, &str)] = files![
    "ptx/copy.cuh",
    "ptx/hopper.cuh",
    "ptx/mma.cuh",
    "ptx/scalar.cuh",
    "ptx/sync.cuh",
    "shared/bias_gradient.cu",
    "shared/combine.cu",
    "shared/delta.cu",
    "shared/finish_dq.cu",
    "shared/gradient.cuh",
    "shared/item.cuh",
    "shared/lengths.cuh",
    "shared/mask.cuh",
    "shared/merge.cu",
    "shared/merge.cuh",
    "shared/pack_mask.cu",
    "shared/pages.cu",
    "shared/partial.cuh",
    "shared/pattern.cuh",
    "shared/place.cu",
    "shared/progress.cuh",
    "shared/quantised.cuh",
    "shared/rows.cuh",
    "shared/schedule.cu",
    "shared/score.cuh",
    "shared/sink_gradient.cu",
    "shared/softmax.cuh",
    "shared/state.cuh",
    "shared/statistics.cuh",
    "shared/status.cuh",
    "shared/sum.cu",
    "shared/survey_mask.cu",
    "shared/tile.cuh",
    "shared/view.cuh",
    "shared/warp.cuh",
    "sm80/backward.cu",
    "sm80/decode.cu",
    "sm80/forward.cu",
    "sm80/product.cuh",
    "sm80/stream.cuh",
    "sm80/wide.cu",
    "sm90/backward.cu",
    "sm90/bias.cuh",
    "sm90/forward.cu",
    "sm90/pipeline.cuh",
    "sm90/product.cuh",
];

/// Every kernel file, by the name that includes it.
pub(crate) static FILES: LazyLock<Vec<(&str, &str)>> =
    LazyLock::new(|| [WRITTEN, &[("generated/wgmma.cuh", wgmma().leak())]].concat());

/// The forms of `wgmma` at every width, as `ptx/hopper.cuh` describes them.
fn wgmma() -> String {
    let form = |width: u32, held: bool, adds: bool| {
        let (name, access) = if adds { ("wgmma_add", '+') } else { ("wgmma", '=') };
        let list = |range: Range<u32>, item: &dyn Fn(u32) -> String| range.map(item).collect::<Vec<_>>().join(", ");
        let (sums, numbered) = (width / 2, &|n| format!("%{n}"));
        let (d, outputs) =
            (list(0..sums, numbered), list(0..sums, &|n| format!(r#""{access}f"(d[{}][{}])"#, n / 4, n % 4)));
        let ([b, a_turned, b_turned, a], adds) = ([0, 1, 2, 3].map(|n| sums + n), u32::from(adds));
        let (parameter, inputs, left, turns) = match held {
            true => {
                let (inputs, left) = (list(0..4, &|n| format!(r#""r"(a[{n}])"#)), list(a..a + 4, numbered));
                ("const u32 (&a)[4]", inputs, format!("{{{left}}}"), format!("%{b_turned}"))
            }
            false => ("u32 a", r#""r"(a)"#.into(), "a".into(), format!("%{a_turned}, %{b_turned}")),
        };
        format!(
            r#"template <bool A_TURNED, bool B_TURNED>
DEVICE void {name}(float (&d)[{width} / 8][4], {parameter}, u32 b) {{
  asm volatile("{{ .reg .b64 a, b; mov.b64 a, {{%{a}, " DESCRIPTOR_HIGH "}}; mov.b64 b, {{%{b}, " DESCRIPTOR_HIGH "}};"
      "wgmma.mma_async.sync.aligned.m64n{width}k16.f32." ELEMENT "." ELEMENT " {{{d}}}, {left}, b, {adds}, 1, 1, {turns}; }}"
      : {outputs} : "r"(b), "n"(int(A_TURNED)), "n"(int(B_TURNED)), {inputs});
}}
"#
        )
    };
    (16..=256).step_by(16).flat_map(|width| (0..4).map(move |n| form(width, n & 1 != 0, n & 2 != 0))).collect()
}

/// Everything that a compiled kernel depends on, but for the architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub kernel: Kernel,
    pub variant: Variant,
    /// Whether the 16-bit type that the kernel computes in or writes is bf16.
    pub bf16: bool,
}

impl Key {
    pub fn of(launch: &Launch) -> Self {
        let decides = |name: &str| launch.kernel != Kernel::Combine && !name.starts_with("rotary") || name == "out";
        let bf16 = launch.operands.iter().any(|operand| operand.dtype == DType::Bf16 && decides(operand.name));
        let variant = match launch.kernel {
            Kernel::BiasGradient => Variant { tile: mma::BIAS_GRADIENT, group: 1, ..launch.variant },
            _ => launch.variant,
        };
        Key { kernel: launch.kernel, variant, bf16 }
    }

    /// The same kernel for memory that is not aligned.
    pub fn unaligned(self) -> Self {
        Key { variant: Variant { aligned: false, ..self.variant }, ..self }
    }

    /// The translation unit. It includes [`FILES`].
    pub fn source(&self) -> String {
        let (Variant { tile, .. }, variant) = (self.variant, self.variant);
        let element = if self.bf16 { "bf16" } else { "f16" };
        let mut text =
            format!("#define ELEMENT \"{element}\"\nusing u32 = unsigned;\nusing i32 = int;\nusing f32 = float;\n");
        let places = |how: Placement| self.kernel == Kernel::Place(how);
        let numbers = [
            ("HELPER_THREADS", HELPER_THREADS),
            ("THREADS", self.threads()),
            ("BOX_ROWS", self.box_rows().unwrap_or(0)),
            ("ROW_GROUPS", tile.row_groups),
            ("GROUP_ROWS", tile.group_rows),
            ("KEY_GROUPS", tile.key_groups),
            ("KEYS", tile.keys),
            ("STAGES", tile.stages),
            ("STEP", tile.step),
            ("RESIDENT", tile.resident),
            ("HEAD_DIM", variant.head_dim),
            ("VALUE_DIM", variant.value_dim),
            ("GROUP", variant.group),
            ("PAGE_SIZE", variant.page_size),
            ("SLICE", variant.slice),
            ("SLICES", variant.slices),
        ];
        let flags = [
            ("BF16", self.bf16),
            ("ALIGNED", variant.aligned),
            ("LISTED", variant.listed),
            ("FUSED", variant.fused),
            ("SHARING", variant.sharing),
            ("PERSISTENT", variant.persistent),
            ("PARTNERED", variant.partnered),
            ("TRANSPOSED", variant.transposed),
            ("ACCUMULATE", variant.accumulate),
            ("SOFTCAP", variant.softcap),
            ("ALIBI", variant.alibi),
            ("BIASED", variant.biased),
            ("CHUNKED", variant.chunked),
            ("PREFIXED", variant.prefixed),
            ("ELEMENT_MASK", variant.pattern == Some(Pattern::Elements)),
            ("BLOCK_MASK", variant.pattern == Some(Pattern::Blocks)),
            ("TREE_MASK", variant.pattern == Some(Pattern::Tree)),
            ("SPARSE", variant.sparse),
            ("CUT", variant.cut),
            ("E4M3", variant.quantised == Some(DType::E4m3)),
            ("I8", variant.quantised == Some(DType::I8)),
            ("LATENT", variant.latent),
            ("WIDE", self.is_wide()),
            ("UNORDERED", variant.unordered),
            ("DROPOUT", variant.dropout),
            ("PLACE_APPEND", places(Placement::Append)),
            ("PLACE_ROTATE", places(Placement::Rotate)),
            ("PLACE_SLOTS", places(Placement::Slots)),
            ("PLACE_GATHER", places(Placement::Gather)),
        ];
        let mut line = |line: String| writeln!(text, "{line}").expect("writing to a string cannot fail");
        line(format!("#define IN_CLUSTERS {}", if variant.partnered { "__cluster_dims__(2)" } else { "" }));
        numbers.iter().for_each(|(name, value)| line(format!("constexpr int {name} = {value};")));
        flags.iter().for_each(|(name, value)| line(format!("constexpr bool {name} = {value};")));
        plan::constants().iter().for_each(|(name, value)| line(format!("constexpr u32 {name} = {value};")));
        for (name, fields) in plan::STRUCTS {
            let members: String = fields.iter().map(|(field, kind)| format!(" {kind} {field};")).collect();
            let alignment = if fields.len() % 4 == 0 && name != "Params" { "__align__(16) " } else { "" };
            line(format!("struct {alignment}{name} {{{members} }};"));
        }
        line(format!("#include \"{}\"", self.file()));
        text
    }

    fn file(&self) -> &'static str {
        match self.kernel {
            Kernel::Pages => "shared/pages.cu",
            Kernel::Schedule => "shared/schedule.cu",
            Kernel::Attend if self.is_hopper() => "sm90/forward.cu",
            Kernel::Gradient if self.is_hopper() => "sm90/backward.cu",
            Kernel::Attend if self.is_wide() => "sm80/wide.cu",
            Kernel::Attend if self.variant.tile.key_groups > 1 => "sm80/decode.cu",
            Kernel::Attend => "sm80/forward.cu",
            Kernel::Gradient => "sm80/backward.cu",
            Kernel::Delta => "shared/delta.cu",
            Kernel::SinkGradient => "shared/sink_gradient.cu",
            Kernel::FinishDq => "shared/finish_dq.cu",
            Kernel::Sum => "shared/sum.cu",
            Kernel::BiasGradient => "shared/bias_gradient.cu",
            Kernel::PackMask => "shared/pack_mask.cu",
            Kernel::SurveyMask => "shared/survey_mask.cu",
            Kernel::Stash => unreachable!("CUDA kernels have room for every operand"),
            Kernel::Merge => "shared/merge.cu",
            Kernel::Combine => "shared/combine.cu",
            Kernel::Place(_) => "shared/place.cu",
        }
    }

    /// Whether it is a tiled kernel of the `hopper` family, which alone is persistent.
    pub fn is_hopper(&self) -> bool {
        self.variant.persistent && self.variant.tile.rows() > 0
    }

    fn job(&self) -> Job {
        let Variant { head_dim, value_dim, biased, quantised, latent, .. } = self.variant;
        Job {
            backward: self.kernel == Kernel::Gradient,
            head_dim,
            value_dim,
            biased,
            quantised: quantised.is_some(),
            latent,
        }
    }

    fn is_wide(&self) -> bool {
        self.kernel == Kernel::Attend && !self.is_hopper() && self.job().is_wide()
    }

    /// The rows of one tensor copy, if the kernel streams by them. Short runs are quicker to copy row by row.
    pub fn box_rows(&self) -> Option<u32> {
        let Variant { tile, page_size, aligned, .. } = self.variant;
        let whole = |rows: &u32| tile.keys.is_multiple_of(*rows) && page_size.is_multiple_of(*rows);
        (1..=tile.keys / 16).rev().map(|runs| 16 * runs).find(whole).filter(|_| self.is_hopper() && aligned)
    }

    /// Threads in a block. `hopper` has a warpgroup that loads, and in the backward pass one for dQ.
    pub fn threads(&self) -> u32 {
        let (tile, backward) = (self.variant.tile, self.kernel == Kernel::Gradient);
        let serving = if self.is_hopper() { 128 << u32::from(backward) } else { 0 };
        if tile.rows() == 0 { HELPER_THREADS } else { 32 * tile.row_groups * tile.key_groups + serving }
    }

    /// Dynamic shared memory.
    pub fn shared_bytes(&self) -> u32 {
        match self.kernel {
            Kernel::BiasGradient => mma::BIAS_GRADIENT_BYTES,
            _ if self.is_hopper() => hopper::shared_bytes(self.job(), self.variant.tile),
            _ => mma::shared_bytes(self.job(), self.variant.tile),
        }
    }
}
