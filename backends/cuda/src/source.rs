//! The kernels' text, and the constants that specialise it.

use std::fmt::Write;

use tilefold_core::DType;
use tilefold_core::plan::{self, HELPER_THREADS, Kernel, Launch, Placement, Variant};

macro_rules! files {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("../kernels/", $name))),)*] };
}

/// Every kernel file, by the name that includes it.
pub(crate) const FILES: &[(&str, &str)] = files![
    "ptx/copy.cuh",
    "ptx/mma.cuh",
    "ptx/scalar.cuh",
    "ptx/sync.cuh",
    "shared/combine.cu",
    "shared/delta.cu",
    "shared/finish_dq.cu",
    "shared/item.cuh",
    "shared/lengths.cuh",
    "shared/mask.cuh",
    "shared/merge.cu",
    "shared/pages.cu",
    "shared/partial.cuh",
    "shared/place.cu",
    "shared/rows.cuh",
    "shared/schedule.cu",
    "shared/score.cuh",
    "shared/sink_gradient.cu",
    "shared/state.cuh",
    "shared/statistics.cuh",
    "shared/status.cuh",
    "shared/sum.cu",
    "shared/view.cuh",
    "sm80/backward.cu",
    "sm80/decode.cu",
    "sm80/forward.cu",
    "sm80/softmax.cuh",
    "sm80/tile.cuh",
    "sm80/warp.cuh",
];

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
        Key { kernel: launch.kernel, variant: launch.variant, bf16 }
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
            ("ROW_GROUPS", tile.row_groups),
            ("GROUP_ROWS", tile.group_rows),
            ("KEY_GROUPS", tile.key_groups),
            ("KEYS", tile.keys),
            ("STAGES", tile.stages),
            ("STEP", tile.step),
            ("RESIDENT", tile.resident),
            ("HEAD_DIM", variant.head_dim),
            ("VALUE_DIM", variant.value_dim),
            ("PAGE_SIZE", variant.page_size),
        ];
        let flags = [
            ("BF16", self.bf16),
            ("ALIGNED", variant.aligned),
            ("LISTED", variant.listed),
            ("FUSED", variant.fused),
            ("TRANSPOSED", variant.transposed),
            ("ACCUMULATE", variant.accumulate),
            ("SOFTCAP", variant.softcap),
            ("ALIBI", variant.alibi),
            ("UNORDERED", variant.unordered),
            ("DROPOUT", variant.dropout),
            ("PLACE_APPEND", places(Placement::Append)),
            ("PLACE_ROTATE", places(Placement::Rotate)),
            ("PLACE_SLOTS", places(Placement::Slots)),
            ("PLACE_GATHER", places(Placement::Gather)),
        ];
        let mut line = |line: String| writeln!(text, "{line}").expect("writing to a string cannot fail");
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
            Kernel::Attend if self.variant.tile.key_groups > 1 => "sm80/decode.cu",
            Kernel::Attend => "sm80/forward.cu",
            Kernel::Gradient => "sm80/backward.cu",
            Kernel::Delta => "shared/delta.cu",
            Kernel::SinkGradient => "shared/sink_gradient.cu",
            Kernel::FinishDq => "shared/finish_dq.cu",
            Kernel::Sum => "shared/sum.cu",
            Kernel::Merge => "shared/merge.cu",
            Kernel::Combine => "shared/combine.cu",
            Kernel::Place(_) => "shared/place.cu",
        }
    }

    /// Threads in a block.
    pub fn threads(&self) -> u32 {
        let tile = self.variant.tile;
        if tile.rows() == 0 { HELPER_THREADS } else { 32 * tile.row_groups * tile.key_groups }
    }

    /// Dynamic shared memory.
    pub fn shared_bytes(&self) -> u32 {
        crate::tiles::shared_bytes(
            self.kernel == Kernel::Gradient,
            self.variant.tile,
            self.variant.head_dim,
            self.variant.value_dim,
        )
    }
}
