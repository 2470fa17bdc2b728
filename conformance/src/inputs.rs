//! Seeded random inputs.

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;
use tilefold::{DType, HostTensor, Layout, Options, Role, Tensors};

/// Large tensors are cut at random from this many samples, which is far faster than drawing every element.
const SAMPLES: usize = 1 << 20;
const CUT: usize = 4093;
/// The standard deviation of 8-bit elements.
const QUANTISED_SPREAD: f64 = 32.0;

fn normal_bytes(dtype: DType, elements: usize, seed: u64) -> Vec<u8> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let spread = if DType::QUANTISED.contains(&dtype) { QUANTISED_SPREAD } else { 1.0 };
    let drawn = HostTensor::from_fn(dtype, &[elements.min(SAMPLES)], |_| spread * rng.sample::<f64, _>(StandardNormal));
    if elements <= SAMPLES {
        return drawn.memory().to_vec();
    }
    let mut bytes = vec![0; elements * dtype.size()];
    let starts: Vec<usize> = (0..elements.div_ceil(CUT)).map(|_| rng.random_range(0..SAMPLES - CUT)).collect();
    let copy =
        |(cut, start): (&mut [u8], usize)| cut.copy_from_slice(&drawn.memory()[start * dtype.size()..][..cut.len()]);
    bytes.par_chunks_mut(CUT * dtype.size()).zip(starts).for_each(copy);
    bytes
}

fn contiguous(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> HostTensor {
    HostTensor::from_bytes(Layout::contiguous(dtype, shape), bytes).expect("the bytes were made for this shape")
}

/// A tensor of standard normal values, times 32 in the 8-bit types.
pub fn normal(dtype: DType, shape: &[usize], seed: u64) -> HostTensor {
    contiguous(dtype, shape, normal_bytes(dtype, shape.iter().product(), seed))
}

/// An i32 tensor of one axis.
pub fn indices(values: impl IntoIterator<Item = i64>) -> HostTensor {
    let values: Vec<i64> = values.into_iter().collect();
    HostTensor::from_fn(DType::I32, &[values.len()], |n| values[n] as f64)
}

/// A mask in which `shows(row, column)` gives each entry. Rows count through the leading axes.
pub fn mask(shape: &[usize], mut shows: impl FnMut(usize, usize) -> bool) -> HostTensor {
    let width = shape[shape.len() - 1];
    HostTensor::from_fn(DType::Bool, shape, |n| shows(n / width, n % width).into())
}

/// Whether `node` is `from` or lies below it, in a binary tree that is numbered level by level.
pub fn descends(node: usize, from: usize) -> bool {
    (0..usize::BITS).any(|generations| (node + 1) >> generations == from + 1)
}

/// Where a batch's keys lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// In `k` and `v`: dense if all sequences are alike, else packed.
    Plain,
    /// In packed `k` and `v`, even if all sequences are alike.
    Packed,
    /// In rows of a cache.
    Cache,
    /// In shuffled pages of this size.
    Paged(usize),
}

/// The shape of a batch, from which random inputs are made. Cache slots that no sequence uses hold NaN.
#[derive(Clone, Debug)]
pub struct Batch {
    /// The dtype.
    pub dtype: DType,
    /// Query heads and KV heads.
    pub heads: [usize; 2],
    /// Elements of a key and of a value.
    pub dims: [usize; 2],
    /// Each sequence's queries and keys.
    pub lengths: Vec<[usize; 2]>,
    /// Where the keys lie.
    pub storage: Storage,
    /// The dtype of a cache that has 8 bits.
    pub quantised: Option<DType>,
    /// Whether the values are the first elements of the cached keys.
    pub latent: bool,
    /// Whether each sequence's last keys, one for each query, are new tokens to append to the cache.
    pub appends: bool,
    /// For each sequence, the keys at its start whose pages are those of the sequence before it.
    pub shared: Vec<usize>,
    /// What the values are drawn from.
    pub seed: u64,
}

impl Batch {
    /// Sequences of these lengths, with one f16 head of 64.
    pub fn new(lengths: &[[usize; 2]]) -> Self {
        let lengths = lengths.to_vec();
        Batch {
            dtype: DType::F16,
            heads: [1, 1],
            dims: [64, 64],
            lengths,
            storage: Storage::Plain,
            quantised: None,
            latent: false,
            appends: false,
            shared: vec![],
            seed: 0,
        }
    }

    /// The same with other heads.
    pub fn heads(self, heads: usize, kv_heads: usize, dim: usize) -> Self {
        Batch { heads: [heads, kv_heads], dims: [dim, dim], ..self }
    }

    /// The same in another dtype.
    pub fn dtype(self, dtype: DType) -> Self {
        Batch { dtype, ..self }
    }

    /// The same with its keys elsewhere.
    pub fn stored(self, storage: Storage) -> Self {
        Batch { storage, ..self }
    }

    /// The same with each query's key still to be appended.
    pub fn appending(self) -> Self {
        Batch { appends: true, ..self }
    }

    /// The same with an 8-bit cache.
    pub fn quantised(self, dtype: DType) -> Self {
        Batch { quantised: Some(dtype), ..self }
    }

    /// The same with the first `width` elements of each cached key as its value.
    pub fn latent(self, width: usize) -> Self {
        Batch { latent: true, dims: [self.dims[0], width], ..self }
    }

    /// The options without which its tensors make no call.
    pub fn options(&self) -> Options {
        Options { latent: self.latent.then_some(self.dims[1] as u32), ..Options::default() }
    }

    /// Random inputs.
    pub fn tensors(&self) -> Tensors<HostTensor> {
        let cached = matches!(self.storage, Storage::Cache | Storage::Paged(_));
        let alike = self.lengths.windows(2).all(|pair| pair[0][0] == pair[1][0] && (cached || pair[0] == pair[1]));
        let packed = !alike || self.storage == Storage::Packed;
        let rows = |role: Role, side: usize, heads: usize, dim: usize| {
            let tokens: usize = self.lengths.iter().map(|lengths| lengths[side]).sum();
            let batch = self.lengths.len();
            let shape = if packed { vec![tokens, heads, dim] } else { vec![batch, tokens / batch.max(1), heads, dim] };
            (role, normal(self.dtype, &shape, self.seed * 64 + role as u64))
        };
        let boundaries = |role: Role, side: usize| {
            let ends = self.lengths.iter().scan(0, |end, lengths| {
                *end += lengths[side] as i64;
                Some(*end)
            });
            packed.then(|| (role, indices([0].into_iter().chain(ends))))
        };
        let mut tensors: Tensors<_> = [rows(Role::Q, 0, self.heads[0], self.dims[0])].into_iter().collect();
        tensors.extend(boundaries(Role::CuSeqlensQ, 0));
        if !cached || self.appends {
            let side = usize::from(!cached);
            tensors.extend([
                rows(Role::K, side, self.heads[1], self.dims[0]),
                rows(Role::V, side, self.heads[1], self.dims[1]),
            ]);
        }
        if cached {
            tensors.extend(self.cache())
        } else {
            tensors.extend(boundaries(Role::CuSeqlensK, 1))
        }
        // Powers of two, since WGSL's division may round a tie either way.
        let scales = |odd: usize| {
            HostTensor::from_fn(DType::F32, &self.heads[1..], |head| [1.0, 0.5][(head + odd) % 2] / QUANTISED_SPREAD)
        };
        tensors.extend(self.quantised.into_iter().flat_map(|_| [(Role::KScale, scales(0)), (Role::VScale, scales(1))]));
        if self.latent {
            [Role::V, Role::VCache, Role::VScale].into_iter().for_each(|role| drop(tensors.take(role)));
        }
        tensors
    }

    fn cache(&self) -> Vec<(Role, HostTensor)> {
        let longest = self.lengths.iter().map(|[_, keys]| *keys).max().unwrap_or(0);
        let (page, width) = match self.storage {
            Storage::Paged(page) => (page, longest.div_ceil(page)),
            _ => (longest + 5, 1),
        };
        let paged = self.storage != Storage::Cache;
        let shared = |b: usize| self.shared.get(b).filter(|_| b > 0).map_or(0, |keys| keys / page);
        let own = |b: usize| if paged { self.lengths[b][1].div_ceil(page) - shared(b) } else { 1 };
        let pool = (0..self.lengths.len()).map(own).sum::<usize>() + usize::from(paged);
        let mut order: Vec<usize> = (0..pool).collect();
        if paged {
            order.shuffle(&mut SmallRng::seed_from_u64(self.seed));
        }
        let filled: Vec<usize> =
            self.lengths.iter().map(|[queries, keys]| keys - queries * usize::from(self.appends)).collect();
        let (mut rows, mut used) = (Vec::<Vec<usize>>::new(), vec![0; pool]);
        for (b, filled) in filled.iter().enumerate() {
            let inherited = rows.last().map_or(&[][..], |before| &before[..shared(b)]).to_vec();
            rows.push(inherited.into_iter().chain(order.drain(..own(b))).collect());
            for (n, &at) in rows[b].iter().enumerate() {
                used[at] = used[at].max(filled.saturating_sub(n * page).min(page));
            }
        }
        let dtype = self.quantised.unwrap_or(self.dtype);
        let cache = |role: Role, dim: usize| {
            let slot_bytes = self.heads[1] * dim * dtype.size();
            let mut bytes = normal_bytes(dtype, pool * page * self.heads[1] * dim, self.seed * 64 + role as u64);
            bytes
                .chunks_mut(page * slot_bytes)
                .zip(&used)
                .for_each(|(slots, used)| slots[used * slot_bytes..].fill(0xff));
            (role, contiguous(dtype, &[pool, page, self.heads[1], dim], bytes))
        };
        let entry = |n: usize| rows[n / width].get(n % width).map_or(-1.0, |&at| at as f64);
        let table = paged.then(|| (Role::BlockTable, HostTensor::from_fn(DType::I32, &[rows.len(), width], entry)));
        let lengths = (Role::CacheSeqlens, indices(filled.iter().map(|&keys| keys as i64)));
        [cache(Role::KCache, self.dims[0]), cache(Role::VCache, self.dims[1]), lengths]
            .into_iter()
            .chain(table)
            .collect()
    }
}
