//! The tensors that come with a KV cache.

use super::check::Axis::{self, Any, Is};
use super::{Addressing, Checker, MAX_KEY_DIM, MAX_ROWS, Shape};
use crate::DType::{self, F32, I32};
use crate::{Error, Options, Result, Role};

/// Claims the caches, notes their heads in `shape`, and returns the lengths of their first two axes.
fn caches(checker: &mut Checker, dtypes: &[DType], axes: [Axis; 3], shape: &mut Shape) -> Result<[usize; 2]> {
    let k = checker.input(Role::KCache, dtypes, &[axes[0], axes[1], Any("Hkv"), axes[2]])?;
    let dtype = checker.layout(Role::KCache)?.dtype();
    let v = checker.optional(Role::VCache, &[dtype], &[Is("", k[0]), Is("", k[1]), Is("Hkv", k[2]), Any("Dv")])?;
    (shape.kv_heads, shape.head_dim, shape.value_dim) = (k[2], k[3], v.map_or(1, |v| v[3]));
    Ok([k[0], k[1]])
}

/// Each cache that is there, with its scale.
fn sides(checker: &Checker) -> impl Iterator<Item = [Role; 2]> + use<> {
    let both = [[Role::KCache, Role::KScale], [Role::VCache, Role::VScale]];
    both.into_iter().take(1 + usize::from(checker.has(Role::VCache)))
}

/// Claims the scales of 8-bit caches. Without one, e4m3 stands for itself.
fn scales(checker: &mut Checker, axes: &[Axis]) -> Result<()> {
    let dtype = checker.layout(Role::KCache)?.dtype();
    for [cache, scale] in sides(checker) {
        if checker.has(scale) && !DType::QUANTISED.contains(&dtype) {
            return Err(Error::invalid(
                scale.name(),
                format!("a scale for a `{cache}` of {dtype}"),
                "one of e4m3 or i8",
            ));
        }
        if !checker.has(scale) && dtype == DType::I8 {
            return Err(Error::invalid(scale.name(), "nothing", format!("the scale of the i8 `{cache}`")));
        }
        checker.broadcast(scale, &[F32], axes, 0)?;
    }
    Ok(())
}

/// Values that are the first elements of the keys.
fn latent(checker: &Checker, width: Option<u32>, shape: &mut Shape) -> Result<()> {
    match (width.map(|width| width as usize), checker.has(Role::VCache)) {
        (None, true) => Ok(()),
        (None, false) => Err(Error::invalid(Role::VCache.name(), "nothing", "a tensor, or the option `latent`")),
        (Some(_), true) => Err(Error::invalid(Role::VCache.name(), "a tensor", "none, since `latent` is set")),
        (Some(width), false) if (1..=shape.head_dim).contains(&width) => {
            shape.value_dim = width;
            Ok(())
        }
        (Some(width), false) => {
            Err(Error::invalid("latent", width, format!("1 to {}, the keys' length", shape.head_dim)))
        }
    }
}

/// A cache that attention reads, and the new tokens that are appended to it first.
pub(super) fn attended(checker: &mut Checker, options: &Options, dtype: DType, shape: &mut Shape) -> Result<()> {
    let each = [Is("B", shape.batch)];
    let rows = if checker.optional(Role::CacheBatchIdx, &[I32], &each)?.is_some() { Any("rows") } else { each[0] };
    let (elements, dtypes) = (Is("D", shape.head_dim), &[dtype, DType::E4m3, DType::I8]);
    if let Some(table) = checker.optional(Role::BlockTable, &[I32], &[rows, Any("max pages")])? {
        let [_, page] = caches(checker, dtypes, [Any("pages"), Any("page"), elements], shape)?;
        if page == 0 {
            return Err(Error::invalid(Role::KCache.name(), "pages of 0 tokens", "at least 1"));
        }
        let capacity = table[1] as u64 * page as u64;
        Error::check_limit("the number of tokens in a row of `block_table`", capacity, MAX_ROWS as u64)?;
        (shape.addressing, shape.keys) = (Addressing::Paged, capacity as usize);
    } else {
        let [_, capacity] = caches(checker, dtypes, [rows, Any("capacity"), elements], shape)?;
        (shape.addressing, shape.keys) = (Addressing::Cache, capacity);
    }
    latent(checker, options.latent, shape)?;
    scales(checker, &[each[0], Is("Hkv", shape.kv_heads)])?;
    checker.input(Role::CacheSeqlens, &[I32], &each)?;
    checker.optional(Role::CacheLeftpad, &[I32], &each)?;
    if checker.has(Role::K) || checker.has(Role::V) {
        appended(checker, dtype, shape)?;
    }
    Ok(())
}

fn appended(checker: &mut Checker, dtype: DType, shape: &Shape) -> Result<()> {
    let follows_queries =
        shape.packed && checker.optional(Role::CuSeqlensK, &[I32], &[Is("B + 1", shape.batch + 1)])?.is_none();
    new_tokens(checker, dtype, shape, if follows_queries { Is("T", shape.queries) } else { Any("new tokens") })?;
    if checker.has(Role::RotaryCos) || checker.has(Role::RotarySin) {
        let cos = checker.input(Role::RotaryCos, &[dtype, F32], &[Any("positions"), Any("rotary dimension / 2")])?;
        let table_dtype = checker.layout(Role::RotaryCos)?.dtype();
        checker.input(Role::RotarySin, &[table_dtype], &[Is("", cos[0]), Is("", cos[1])])?;
        if 2 * cos[1] > shape.head_dim {
            let expected = format!("at most {} columns, half the head dimension", shape.head_dim / 2);
            return Err(Error::invalid(Role::RotaryCos.name(), format!("shape {cos:?}"), expected));
        }
    }
    Ok(())
}

fn new_tokens(checker: &mut Checker, dtype: DType, shape: &Shape, tokens: Axis) -> Result<()> {
    let heads = Is("Hkv", shape.kv_heads);
    let k = checker.input(Role::K, &[dtype], &shape.token_axes(tokens, heads, Is("D", shape.head_dim)))?;
    let rows = k[..k.len() - 1].iter().fold(1u64, |rows, &length| rows.saturating_mul(length as u64));
    Error::check_limit("the number of new tokens times heads", rows, MAX_ROWS as u64)?;
    let tokens = Is("new tokens", k[k.len() - 3]);
    if checker.has(Role::VCache) {
        checker.input(Role::V, &[dtype], &shape.token_axes(tokens, heads, Is("Dv", shape.value_dim)))?;
    }
    sides(checker).try_for_each(|[cache, _]| checker.writes(cache))
}

/// A cache that is written and not attended to.
fn pool(checker: &mut Checker) -> Result<(DType, Shape)> {
    let mut shape = Shape { batch: 1, packed: true, addressing: Addressing::Paged, ..Shape::default() };
    let dtypes = [&DType::FLOATS[..], &DType::QUANTISED].concat();
    let [pages, page] = caches(checker, &dtypes, [Any("pages"), Any("page"), Any("D")], &mut shape)?;
    Error::check_limit("the number of slots in the cache", pages as u64 * page as u64, i32::MAX as u64)?;
    if page == 0 || shape.kv_heads == 0 {
        return Err(Error::invalid(Role::KCache.name(), "empty pages", "at least 1 token and 1 head"));
    }
    shape.heads = shape.kv_heads;
    shape.check_dims(Role::KCache, Role::VCache, MAX_KEY_DIM)?;
    Ok((checker.layout(Role::KCache)?.dtype(), shape))
}

pub(super) fn write(checker: &mut Checker) -> Result<(DType, Shape)> {
    let (mut dtype, shape) = pool(checker)?;
    if DType::QUANTISED.contains(&dtype) {
        checker.input(Role::K, &DType::FLOATS, &[Any("T"), Any("Hkv"), Any("D")])?;
        dtype = checker.layout(Role::K)?.dtype();
    }
    scales(checker, &[Is("Hkv", shape.kv_heads)])?;
    let tokens = checker.input(Role::SlotMapping, &[I32], &[Any("T")])?[0];
    new_tokens(checker, dtype, &shape, Is("T", tokens))?;
    Ok((dtype, shape))
}

pub(super) fn copy(checker: &mut Checker) -> Result<(DType, Shape)> {
    let (dtype, shape) = pool(checker)?;
    let pairs = checker.input(Role::PageCopies, &[I32], &[Any("N"), Is("", 2)])?[0] as u64;
    let rows = (pairs * checker.layout(Role::KCache)?.shape()[1] as u64).saturating_mul(shape.kv_heads as u64);
    Error::check_limit("the number of copied tokens times heads", rows, MAX_ROWS as u64)?;
    sides(checker).try_for_each(|[cache, _]| checker.writes(cache))?;
    Ok((dtype, shape))
}
