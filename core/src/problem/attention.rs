//! The tensors that attention and its merge take.

use super::check::Axis::{self, Any, Is};
use super::{Addressing, Checker, MAX_HEAD_DIM, MAX_KEY_DIM, MAX_ROWS, Shape, cache, masks};
use crate::DType::{self, F32, I32};
use crate::{Error, Options, Result, Role};

impl Shape {
    /// The axes of a tensor that has one row for each token and head.
    pub(super) fn token_axes(&self, tokens: Axis, heads: Axis, elements: Axis) -> Vec<Axis> {
        [Is("B", self.batch), tokens, heads, elements][usize::from(self.packed)..].to_vec()
    }

    fn out_axes(&self) -> Vec<Axis> {
        self.token_axes(Is("queries", self.queries), Is("H", self.heads), Is("Dv", self.value_dim))
    }

    fn lse_axes(&self) -> Vec<Axis> {
        [Is("B", self.batch), Is("H", self.heads), Is("queries", self.queries)][usize::from(self.packed)..].to_vec()
    }

    pub(super) fn check_dims(&self, keys: Role, values: Role, most: usize) -> Result<()> {
        for (role, dim, most) in [(keys, self.head_dim, most), (values, self.value_dim, MAX_HEAD_DIM)] {
            if dim == 0 {
                return Err(Error::invalid(role.name(), "a head dimension of 0", "at least 1"));
            }
            Error::check_limit(format_args!("the head dimension of `{role}`"), dim as u64, most as u64)?;
        }
        Ok(())
    }
}

pub(super) fn forward(checker: &mut Checker, options: &Options) -> Result<(DType, Shape)> {
    let (dtype, shape) = inputs(checker, options, MAX_KEY_DIM)?;
    results(checker, options, dtype, &shape)?;
    Ok((dtype, shape))
}

pub(super) fn backward(checker: &mut Checker, options: &Options) -> Result<(DType, Shape)> {
    if checker.has(Role::KCache) || checker.has(Role::VCache) {
        return Err(Error::invalid(Role::KCache.name(), "a KV cache", "dense or packed keys in a backward pass"));
    }
    let (dtype, shape) = inputs(checker, options, MAX_HEAD_DIM)?;
    checker.input(Role::Out, &[dtype, F32], &shape.out_axes())?;
    checker.input(Role::Lse, &[F32], &shape.lse_axes())?;
    checker.input(Role::Dout, &[dtype], &shape.out_axes())?;
    checker.optional(Role::Dlse, &[F32], &shape.lse_axes())?;
    if options.bias_gradient {
        checker.layout(Role::Bias)?;
    }
    let always = [(Role::Q, Role::Dq), (Role::K, Role::Dk), (Role::V, Role::Dv), (Role::Sinks, Role::Dsinks)];
    let requested = (options.bias_gradient || checker.has(Role::Dbias)).then_some((Role::Bias, Role::Dbias));
    for (input, gradient) in always.into_iter().chain(requested) {
        let Ok(layout) = checker.layout(input) else { continue };
        let axes: Vec<Axis> = layout.shape().iter().map(|&length| Is("", length)).collect();
        if options.accumulate && !checker.has(gradient) {
            return Err(Error::invalid(gradient.name(), "nothing", "an f32 tensor to accumulate into"));
        }
        let dtypes = if options.accumulate { [F32; 2] } else { result_dtypes(options, layout.dtype()) };
        checker.output(gradient, &dtypes, &axes)?;
    }
    Ok((dtype, shape))
}

pub(super) fn merge(checker: &mut Checker, options: &Options) -> Result<(DType, Shape)> {
    let packed = checker.layout(Role::OutA)?.shape().len() == 3;
    let (dtype, shape) = rows(checker, Role::OutA, packed)?;
    shape.check_dims(Role::OutA, Role::OutA, MAX_HEAD_DIM)?;
    checker.input(Role::OutB, &DType::FLOATS, &shape.out_axes())?;
    checker.input(Role::LseA, &[F32], &shape.lse_axes())?;
    checker.input(Role::LseB, &[F32], &shape.lse_axes())?;
    // States are often f32 and their merge the model's dtype.
    let wanted = checker.layout(Role::Out).map(|out| out.dtype()).ok().filter(|dtype| DType::FLOATS.contains(dtype));
    results(checker, options, wanted.unwrap_or(dtype), &shape)?;
    Ok((dtype, shape))
}

/// Reads the sizes off a tensor that has a row for each query and head.
fn rows(checker: &mut Checker, role: Role, packed: bool) -> Result<(DType, Shape)> {
    let found = checker.layout(role)?.shape();
    if !packed && found.len() == 3 {
        let expected = "[B, S, H, D], or [T, H, D] together with `cu_seqlens_q`";
        return Err(Error::invalid(role.name(), format!("shape {found:?}"), expected));
    }
    let axes = [Any("B"), Any(if packed { "T" } else { "S" }), Any("H"), Any("D")];
    let mut sizes = checker.input(role, &DType::FLOATS, &axes[usize::from(packed)..])?;
    let batch = if packed { 1 } else { sizes.remove(0) };
    let (queries, heads, head_dim) = (sizes[0], sizes[1], sizes[2]);
    if heads == 0 {
        return Err(Error::invalid(role.name(), "0 heads", "at least 1"));
    }
    let rows = (batch as u64 * queries as u64).saturating_mul(heads as u64);
    Error::check_limit("the number of queries times heads", rows, MAX_ROWS as u64)?;
    let shape =
        Shape { batch, packed, queries, heads, kv_heads: heads, head_dim, value_dim: head_dim, ..Shape::default() };
    Ok((checker.layout(role)?.dtype(), shape))
}

fn inputs(checker: &mut Checker, options: &Options, most_dim: usize) -> Result<(DType, Shape)> {
    let boundaries = checker.optional(Role::CuSeqlensQ, &[I32], &[Any("B + 1")])?;
    let (dtype, mut shape) = rows(checker, Role::Q, boundaries.is_some())?;
    if let Some(boundaries) = boundaries {
        let empty = || Error::invalid(Role::CuSeqlensQ.name(), "no entries", "B + 1 of them");
        shape.batch = boundaries[0].checked_sub(1).ok_or_else(empty)?;
    }
    let keys = if checker.has(Role::KCache) || checker.has(Role::VCache) {
        if options.dropout.is_some() {
            return Err(Error::invalid("dropout", "a KV cache", "dense or packed keys"));
        }
        cache::attended(checker, options, dtype, &mut shape)?;
        Role::KCache
    } else {
        if let Some(width) = options.latent {
            return Err(Error::invalid("latent", format!("{width} without a cache"), "`k_cache`"));
        }
        uncached(checker, dtype, &mut shape)?;
        Role::K
    };
    shape.check_dims(Role::Q, if shape.is_cached() { Role::VCache } else { Role::V }, most_dim)?;
    if shape.kv_heads == 0 || shape.heads % shape.kv_heads != 0 {
        let expected = format!("a divisor of the {} heads of `q`; the axes are tokens, heads, elements", shape.heads);
        return Err(Error::invalid(keys.name(), format!("{} heads", shape.kv_heads), expected));
    }
    Error::check_limit("the number of query heads for each KV head", shape.group() as u64, 1 << 18)?;
    masks::check(checker, options, dtype, &shape)?;
    Ok((dtype, shape))
}

fn uncached(checker: &mut Checker, dtype: DType, shape: &mut Shape) -> Result<()> {
    let k = checker.input(Role::K, &[dtype], &shape.token_axes(Any("keys"), Any("Hkv"), Is("D", shape.head_dim)))?;
    (shape.keys, shape.kv_heads) = (k[k.len() - 3], k[k.len() - 2]);
    let axes = shape.token_axes(Is("keys", shape.keys), Is("Hkv", shape.kv_heads), Any("Dv"));
    shape.value_dim = checker.input(Role::V, &[dtype], &axes)?[axes.len() - 1];
    if shape.packed {
        shape.addressing = Addressing::Packed;
        checker.input(Role::CuSeqlensK, &[I32], &[Is("B + 1", shape.batch + 1)])?;
    }
    Ok(())
}

/// The dtypes that a result may have, the default first.
fn result_dtypes(options: &Options, dtype: DType) -> [DType; 2] {
    [if options.f32_output { F32 } else { dtype }, F32]
}

fn results(checker: &mut Checker, options: &Options, dtype: DType, shape: &Shape) -> Result<()> {
    let wants_lse = checker.has(Role::Lse) || !checker.has(Role::Out);
    checker.output(Role::Out, &result_dtypes(options, dtype), &shape.out_axes())?;
    if wants_lse {
        checker.output(Role::Lse, &[F32], &shape.lse_axes())?;
    }
    Ok(())
}
