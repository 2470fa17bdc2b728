//! The tensors that come with a KV cache.

use super::check::Axis::{self, Any, Is};
use super::{Addressing, Checker, MAX_ROWS, Shape};
use crate::DType::{self, F32, I32};
use crate::{Error, Result, Role};

/// Claims both caches, notes their heads in `shape`, and returns the lengths of their first two axes.
fn caches(checker: &mut Checker, dtypes: &[DType], axes: [Axis; 3], shape: &mut Shape) -> Result<[usize; 2]> {
    let k = checker.input(Role::KCache, dtypes, &[axes[0], axes[1], Any("Hkv"), axes[2]])?;
    let dtype = checker.layout(Role::KCache)?.dtype();
    let v = checker.input(Role::VCache, &[dtype], &[Is("", k[0]), Is("", k[1]), Is("Hkv", k[2]), Any("Dv")])?;
    (shape.kv_heads, shape.head_dim, shape.value_dim) = (k[2], k[3], v[3]);
    Ok([k[0], k[1]])
}

/// A cache that attention reads, and the new tokens that are appended to it first.
pub(super) fn attended(checker: &mut Checker, dtype: DType, shape: &mut Shape) -> Result<()> {
    let each = [Is("B", shape.batch)];
    let rows = if checker.optional(Role::CacheBatchIdx, &[I32], &each)?.is_some() { Any("rows") } else { each[0] };
    let elements = Is("D", shape.head_dim);
    if let Some(table) = checker.optional(Role::BlockTable, &[I32], &[rows, Any("max pages")])? {
        let [_, page] = caches(checker, &[dtype], [Any("pages"), Any("page"), elements], shape)?;
        if page == 0 {
            return Err(Error::invalid(Role::KCache.name(), "pages of 0 tokens", "at least 1"));
        }
        let capacity = table[1] as u64 * page as u64;
        Error::check_limit("the number of tokens in a row of `block_table`", capacity, MAX_ROWS as u64)?;
        (shape.addressing, shape.keys) = (Addressing::Paged, capacity as usize);
    } else {
        let [_, capacity] = caches(checker, &[dtype], [rows, Any("capacity"), elements], shape)?;
        (shape.addressing, shape.keys) = (Addressing::Cache, capacity);
    }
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
    checker.input(Role::V, &[dtype], &shape.token_axes(tokens, heads, Is("Dv", shape.value_dim)))?;
    checker.writes(Role::KCache)?;
    checker.writes(Role::VCache)
}

/// A cache that is written and not attended to.
fn pool(checker: &mut Checker) -> Result<(DType, Shape)> {
    let mut shape = Shape { batch: 1, packed: true, addressing: Addressing::Paged, ..Shape::default() };
    let [pages, page] = caches(checker, &DType::FLOATS, [Any("pages"), Any("page"), Any("D")], &mut shape)?;
    Error::check_limit("the number of slots in the cache", pages as u64 * page as u64, i32::MAX as u64)?;
    if page == 0 || shape.kv_heads == 0 {
        return Err(Error::invalid(Role::KCache.name(), "empty pages", "at least 1 token and 1 head"));
    }
    shape.heads = shape.kv_heads;
    shape.check_dims(Role::KCache, Role::VCache)?;
    Ok((checker.layout(Role::KCache)?.dtype(), shape))
}

pub(super) fn write(checker: &mut Checker) -> Result<(DType, Shape)> {
    let (dtype, shape) = pool(checker)?;
    let tokens = checker.input(Role::SlotMapping, &[I32], &[Any("T")])?[0];
    new_tokens(checker, dtype, &shape, Is("T", tokens))?;
    Ok((dtype, shape))
}

pub(super) fn copy(checker: &mut Checker) -> Result<(DType, Shape)> {
    let (dtype, shape) = pool(checker)?;
    let pairs = checker.input(Role::PageCopies, &[I32], &[Any("N"), Is("", 2)])?[0] as u64;
    let rows = (pairs * checker.layout(Role::KCache)?.shape()[1] as u64).saturating_mul(shape.kv_heads as u64);
    Error::check_limit("the number of copied tokens times heads", rows, MAX_ROWS as u64)?;
    checker.writes(Role::KCache)?;
    checker.writes(Role::VCache)?;
    Ok((dtype, shape))
}
