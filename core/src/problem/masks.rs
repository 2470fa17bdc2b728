//! The tensors that change scores, or hide them.

use super::check::Axis::{self, Any, Is};
use super::{Addressing, Checker, Shape};
use crate::DType::{self, Bool, F32, I32};
use crate::{Alignment, Error, Offsets, Options, Result, Role};

/// The axes of the scores, in blocks of `size`. Where lengths live on the device, kernels hold them to the tensor's.
fn score_axes(shape: &Shape, size: [u32; 2], names: [&'static str; 2]) -> [Axis; 4] {
    let blocks = |n: usize, length: usize, known: bool| {
        if known { Is(names[n], length.div_ceil(size[n] as usize)) } else { Any(names[n]) }
    };
    let (queries, keys) =
        (blocks(0, shape.queries, !shape.packed), blocks(1, shape.keys, shape.addressing == Addressing::Dense));
    [Is("B", shape.batch), Is("H", shape.heads), queries, keys]
}

pub(super) fn check(checker: &mut Checker, options: &Options, dtype: DType, shape: &Shape) -> Result<()> {
    let slopes = [Is("B", shape.batch), Is("H", shape.heads)];
    let per_sequence = checker.layout(Role::AlibiSlopes).is_ok_and(|slopes| slopes.shape().len() == 2);
    checker.optional(Role::AlibiSlopes, &[F32], &slopes[usize::from(!per_sequence)..])?;
    checker.optional(Role::Sinks, &[F32], &slopes[1..])?;
    if checker.optional(Role::PrefixLens, &[I32], &slopes[..1])?.is_some() && options.chunk.is_some() {
        return Err(Error::invalid("chunk", "a length beside `prefix_lens`", "only one of the two"));
    }
    if let [first, second, ..] = Vec::from_iter(Role::MASKS.into_iter().filter(|&role| checker.has(role)))[..] {
        return Err(Error::invalid(second.name(), format!("a tensor beside `{first}`"), "only one of the two"));
    }
    let scores = score_axes(shape, [1, 1], ["queries", "keys"]);
    checker.broadcast(Role::Bias, &[dtype, F32], &scores, 1)?;
    checker.broadcast(Role::Mask, &[Bool], &scores, 1)?;
    match (checker.has(Role::BlockMask), options.block_size) {
        (true, Some(size)) => {
            checker.broadcast(Role::BlockMask, &[Bool], &score_axes(shape, size, ["query blocks", "key blocks"]), 1)?
        }
        (true, None) => return Err(Error::invalid("block_size", "nothing", "the size of the blocks of `block_mask`")),
        (false, Some(_)) => {
            return Err(Error::invalid(Role::BlockMask.name(), "nothing", "a tensor, as `block_size` is set"));
        }
        (false, None) => {}
    }
    if checker.has(Role::TreeMask) { tree(checker, options, scores) } else { Ok(()) }
}

fn tree(checker: &mut Checker, options: &Options, [batch, heads, queries, _]: [Axis; 4]) -> Result<()> {
    let name = Role::TreeMask.name();
    if options.alignment != Alignment::BottomRight || (Offsets { head: 0, ..options.offsets }) != Offsets::default() {
        return Err(Error::invalid(name, "top-left alignment or offsets", "queries that stand at the last keys"));
    }
    if checker.has(Role::RotaryCos) {
        return Err(Error::invalid(
            name,
            "rotary tables",
            "tokens that are already rotated by their depth in the tree",
        ));
    }
    let [.., rows, _] = checker.layout(Role::TreeMask)?.broadcast::<4>().0;
    let side = if let Any(name) = queries { Is(name, rows) } else { queries };
    checker.broadcast(Role::TreeMask, &[Bool], &[batch, heads, side, side], 2)
}
