//! The tensors of a call, by name.

use std::fmt;

use crate::{Error, Result};

macro_rules! roles {
    ($($(#[$doc:meta])* $role:ident $name:literal,)*) => {
        /// What a tensor is to an operation.
        ///
        /// B counts sequences, S the tokens of one and T those of all, H and Hkv heads, D and Dv a head's elements.
        /// Packed tensors have `T` where dense ones have `B, S`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Role { $($(#[$doc])* $role,)* }

        impl Role {
            /// Every role.
            pub const ALL: &[Role] = &[$(Role::$role,)*];

            /// The name in files and error messages.
            pub const fn name(self) -> &'static str {
                match self { $(Role::$role => $name,)* }
            }
        }
    };
}

roles! {
    /// Queries, `[B, Sq, H, D]`.
    Q "q",
    /// Keys, `[B, Sk, Hkv, D]`. With a cache, the new tokens' keys.
    K "k",
    /// Values, `[B, Sk, Hkv, Dv]`. With a cache, the new tokens' values.
    V "v",
    /// Where each packed sequence's queries start, and the last one's end: i32 `[B + 1]`.
    CuSeqlensQ "cu_seqlens_q",
    /// The same for packed keys. New tokens follow `cu_seqlens_q` without it.
    CuSeqlensK "cu_seqlens_k",
    /// Cached keys: `[pages, page, Hkv, D]` with a block table, else `[rows, capacity, Hkv, D]`.
    KCache "k_cache",
    /// Cached values, shaped like the keys but for Dv.
    VCache "v_cache",
    /// Each sequence's pages in order: i32 `[B, max pages]`. Entries that no query reaches may hold anything.
    BlockTable "block_table",
    /// The tokens in each sequence's cache before this call's, left padding included: i32 `[B]`.
    CacheSeqlens "cache_seqlens",
    /// Each sequence's row of the cache, or of the block table: i32 `[B]`.
    CacheBatchIdx "cache_batch_idx",
    /// Each sequence's first valid slot: i32 `[B]`.
    CacheLeftpad "cache_leftpad",
    /// Rotary cosines for queries and new keys, `[positions, rotary dimension / 2]`.
    RotaryCos "rotary_cos",
    /// Rotary sines, shaped like the cosines.
    RotarySin "rotary_sin",
    /// ALiBi slopes: f32 `[H]` or `[B, H]`.
    AlibiSlopes "alibi_slopes",
    /// One logit per head that joins the softmax's denominator: f32 `[H]`.
    Sinks "sinks",
    /// Each new token's `page * page size + row` in the cache, or -1 to skip it: i32 `[T]`.
    SlotMapping "slot_mapping",
    /// Pairs of a page to read and a page to overwrite: i32 `[N, 2]`.
    PageCopies "page_copies",
    /// The output of a merge's first state.
    OutA "out_a",
    /// The lse of a merge's first state.
    LseA "lse_a",
    /// The output of a merge's second state.
    OutB "out_b",
    /// The lse of a merge's second state.
    LseB "lse_b",
    /// The result, `[B, Sq, H, Dv]`, in the inputs' dtype or f32.
    Out "out",
    /// The natural log of each softmax's denominator: f32 `[B, H, Sq]`, or `[H, Tq]` when packed.
    Lse "lse",
    /// The gradient of `out`, in the inputs' dtype.
    Dout "dout",
    /// The gradient of `lse`.
    Dlse "dlse",
    /// The gradient of `q`, in its dtype or f32.
    Dq "dq",
    /// The gradient of `k`.
    Dk "dk",
    /// The gradient of `v`.
    Dv "dv",
    /// The gradient of `sinks`: f32 `[H]`.
    Dsinks "dsinks",
    /// Added to the scores: `[B, H, Sq, Sk]` in the inputs' dtype or f32. Leading axes may be left out, and all but the last
    /// may have length 1. -inf and the dtype's minimum mask a key.
    Bias "bias",
    /// The gradient of `bias`, in its shape.
    Dbias "dbias",
    /// Which keys each query sees: bool, shaped like a bias.
    Mask "mask",
    /// The same with one entry for each block of [`Options::block_size`](crate::Options::block_size).
    BlockMask "block_mask",
    /// Which of a sequence's last keys, one for each query, its queries see: bool `[B, H, Sq, Sq]`, broadcast like a bias.
    TreeMask "tree_mask",
    /// How many of each sequence's first keys are seen also by the queries before them: i32 `[B]`.
    PrefixLens "prefix_lens",
    /// What multiplies the elements of an 8-bit `k_cache`: f32 `[]`, `[Hkv]` or `[B, Hkv]`.
    KScale "k_scale",
    /// The same for `v_cache`.
    VScale "v_scale",
}

impl Role {
    /// The boolean masks. A call takes at most one.
    pub const MASKS: [Role; 3] = [Role::Mask, Role::BlockMask, Role::TreeMask];

    /// Whether the tensor's last axis is a head's elements.
    pub const fn is_wide(self) -> bool {
        use Role::*;
        matches!(self, Q | K | V | KCache | VCache | OutA | OutB | Out | Dout | Dq | Dk | Dv)
    }

    /// Whether the tensor is a gradient that backward computes.
    pub const fn is_gradient(self) -> bool {
        matches!(self, Role::Dq | Role::Dk | Role::Dv | Role::Dsinks | Role::Dbias)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

/// At most one `T` for each [`Role`]: the layouts of a call, its device memory, or its host data.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tensors<T>([Option<T>; Role::ALL.len()]);

impl<T> Default for Tensors<T> {
    fn default() -> Self {
        Tensors(std::array::from_fn(|_| None))
    }
}

impl<T> Tensors<T> {
    /// No tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Queries, keys and values.
    pub fn qkv(q: T, k: T, v: T) -> Self {
        Self::new().with(Role::Q, q).with(Role::K, k).with(Role::V, v)
    }

    /// Adds or replaces a tensor.
    pub fn with(mut self, role: Role, tensor: T) -> Self {
        self.set(role, tensor);
        self
    }

    /// Adds or replaces a tensor, in place.
    pub fn set(&mut self, role: Role, tensor: T) {
        self.0[role as usize] = Some(tensor);
    }

    /// Removes a tensor.
    pub fn take(&mut self, role: Role) -> Option<T> {
        self.0[role as usize].take()
    }

    /// A tensor, if it is there.
    pub fn get(&self, role: Role) -> Option<&T> {
        self.0[role as usize].as_ref()
    }

    /// Whether a tensor is there.
    pub fn has(&self, role: Role) -> bool {
        self.get(role).is_some()
    }

    /// A tensor that has to be there.
    pub fn require(&self, role: Role) -> Result<&T> {
        self.get(role).ok_or_else(|| Error::invalid(role.name(), "nothing", "a tensor"))
    }

    /// The tensors that are there.
    pub fn iter(&self) -> impl Iterator<Item = (Role, &T)> {
        Role::ALL.iter().zip(&self.0).filter_map(|(&role, tensor)| Some((role, tensor.as_ref()?)))
    }

    /// Something made from each tensor.
    pub fn map<'a, U>(&'a self, mut convert: impl FnMut(&'a T) -> U) -> Tensors<U> {
        Tensors(self.0.each_ref().map(|tensor| tensor.as_ref().map(&mut convert)))
    }

    /// A reference to each tensor.
    pub fn as_ref(&self) -> Tensors<&T> {
        self.map(|tensor| tensor)
    }
}

impl<T> Extend<(Role, T)> for Tensors<T> {
    fn extend<I: IntoIterator<Item = (Role, T)>>(&mut self, tensors: I) {
        tensors.into_iter().for_each(|(role, tensor)| self.set(role, tensor));
    }
}

impl<T> FromIterator<(Role, T)> for Tensors<T> {
    fn from_iter<I: IntoIterator<Item = (Role, T)>>(tensors: I) -> Self {
        let mut all = Self::new();
        all.extend(tensors);
        all
    }
}
