//! Options as Python gives them.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tilefold::{Alignment, Dropout, Error, Offsets, Options, Result, Window};

/// An f32 that can be part of a key.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Float(u32);

impl Float {
    fn get(self) -> f32 {
        f32::from_bits(self.0)
    }
}

impl FromPyObject<'_, '_> for Float {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        object.extract::<f32>().map(|value| Float(value.to_bits()))
    }
}

/// Anything that Python takes for true or false.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Flag(bool);

impl FromPyObject<'_, '_> for Flag {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        object.is_truthy().map(Flag)
    }
}

macro_rules! settings {
    ($($name:ident: $type:ty = $schema:literal,)*) => {
        /// The options of a call, which Python passes as a tuple in this order.
        #[derive(Clone, Default, PartialEq, Eq, Hash)]
        pub struct Settings { $($name: $type,)* accumulate: bool }

        impl Settings {
            /// Each option's type in an operator's schema, and its name.
            pub const SCHEMA: &[(&str, &str)] = &[$(($schema, stringify!($name)),)*];

            /// Reads the tuple. An operation that has no options passes an empty one.
            pub fn read(tuple: &Bound<PyTuple>) -> PyResult<Self> {
                let (mut items, mut settings) = (tuple.iter_borrowed(), Settings::default());
                $(if let Some(item) = items.next() {
                    settings.$name = item.extract::<$type>().map_err(|why| mistyped(stringify!($name), why, tuple.py()))?;
                })*
                Ok(settings)
            }
        }
    };
}

// `attention` and `flash_attn_with_kvcache` build the tuple.
settings! {
    scale: Option<Float> = "float?",
    causal: Flag = "bool",
    top_left: Flag = "bool",
    window_left: Option<i64> = "SymInt?",
    window_right: Option<i64> = "SymInt?",
    softcap: Option<Float> = "float?",
    dropout_p: Float = "float",
    query_offset: i64 = "SymInt",
    key_offset: i64 = "SymInt",
    head_offset: i64 = "SymInt",
    rotary_interleaved: Flag = "bool",
    f32_output: Flag = "bool",
    batch_invariant: Flag = "bool",
    deterministic: Flag = "bool",
    shared_prefix: Flag = "bool",
    max_seqlen_q: Option<i64> = "SymInt?",
    max_seqlen_k: Option<i64> = "SymInt?",
    num_splits: i64 = "SymInt",
    kernels: Option<String> = "str?",
    tile: Option<String> = "str?",
    chunk: Option<i64> = "SymInt?",
    block_size: Option<[i64; 2]> = "SymInt[]?",
    latent: Option<i64> = "SymInt?",
    bias_gradient: Flag = "bool",
}

fn mistyped(name: &str, why: PyErr, py: Python) -> PyErr {
    pyo3::exceptions::PyTypeError::new_err(format!("`{name}`: {}", why.value(py)))
}

fn count<T: TryFrom<i64>>(name: &'static str, value: i64) -> Result<T> {
    T::try_from(value).map_err(|_| Error::invalid(name, value, "at least 0, and below 2^32"))
}

fn reach(keys: Option<i64>) -> Result<Option<u32>> {
    match keys {
        None | Some(-1) => Ok(None),
        Some(keys @ 0..) => Ok(Some(keys.try_into().unwrap_or(u32::MAX))),
        Some(keys) => Err(Error::invalid("window_size", keys, "at least 0, or -1 for no bound")),
    }
}

impl Settings {
    /// Those of a context-parallel program's kernel.
    pub fn of_step(options: &Options) -> Self {
        let float = |value: f32| Float(value.to_bits());
        Settings {
            scale: options.scale.map(float),
            causal: Flag(options.causal),
            top_left: Flag(options.alignment == Alignment::TopLeft),
            window_left: options.window.left.map(i64::from),
            window_right: options.window.right.map(i64::from),
            softcap: options.softcap.map(float),
            dropout_p: float(options.dropout.map_or(0.0, |dropout| dropout.probability)),
            query_offset: options.offsets.query.into(),
            key_offset: options.offsets.key.into(),
            head_offset: options.offsets.head.into(),
            deterministic: Flag(options.deterministic),
            max_seqlen_q: options.max_query_len.map(|most| most as i64),
            max_seqlen_k: options.max_key_len.map(|most| most as i64),
            accumulate: options.accumulate,
            ..Settings::default()
        }
    }

    /// Whether the call needs a seed.
    pub fn drops(&self) -> bool {
        self.dropout_p.get() != 0.0
    }

    /// Takes the values from the keys' first elements, unless the caller has said how many. Returns whether it does.
    pub fn share_keys(&mut self, width: usize) -> bool {
        *self.latent.get_or_insert(width as i64) == width as i64
    }

    /// Whether it names kernels that only wgpu has.
    pub fn asks_for_wgpu(&self) -> bool {
        matches!(self.kernels.as_deref(), Some("core" | "matrix"))
    }

    pub fn options(&self, seed: u64) -> Result<Options> {
        Ok(Options {
            scale: self.scale.map(Float::get),
            causal: self.causal.0,
            alignment: if self.top_left.0 { Alignment::TopLeft } else { Alignment::BottomRight },
            window: Window { left: reach(self.window_left)?, right: reach(self.window_right)? },
            chunk: self.chunk.map(|length| count("chunk", length)).transpose()?,
            block_size: match self.block_size {
                Some([queries, keys]) => Some([count("block_size", queries)?, count("block_size", keys)?]),
                None => None,
            },
            latent: self.latent.map(|width| count("latent", width)).transpose()?,
            bias_gradient: self.bias_gradient.0,
            softcap: self.softcap.map(Float::get).filter(|&cap| cap != 0.0),
            dropout: self.drops().then(|| Dropout { probability: self.dropout_p.get(), seed }),
            offsets: Offsets {
                query: count("offsets", self.query_offset)?,
                key: count("offsets", self.key_offset)?,
                head: count("offsets", self.head_offset)?,
            },
            rotary_interleaved: self.rotary_interleaved.0,
            f32_output: self.f32_output.0,
            batch_invariant: self.batch_invariant.0,
            deterministic: self.deterministic.0,
            shared_prefix: self.shared_prefix.0,
            max_query_len: self.max_seqlen_q.map(|most| count("max_seqlen_q", most)).transpose()?,
            max_key_len: self.max_seqlen_k.map(|most| count("max_seqlen_k", most)).transpose()?,
            splits: Some(count("num_splits", self.num_splits)?).filter(|&splits| splits > 0),
            kernels: self.kernels.as_deref().map(str::parse).transpose()?,
            tile: self.tile.as_deref().map(str::parse).transpose()?,
            accumulate: self.accumulate,
        })
    }
}
