//! Options, under the names that they have in Rust.

use tilefold::{Alignment, Dropout, Offsets, Options, Result, Window};
use wasm_bindgen::JsValue;

use crate::values::{choice, count, fields, flag, number, size, sizes, wrong};

pub fn read(value: &JsValue) -> Result<Options> {
    macro_rules! options {
        ($($name:ident: $presence:ident($read:expr),)*) => {{
            let [$($name),*] = fields("options", value, [$(stringify!($name)),*])?;
            Ok(Options { $($name: $name.$presence($read)?,)* ..Options::default() })
        }};
    }
    options! {
        scale: optional(number),
        causal: or_default(flag),
        alignment: or_default(self::alignment),
        window: or_default(self::window),
        chunk: optional(count),
        block_size: optional(self::block_size),
        latent: optional(count),
        softcap: optional(number),
        dropout: optional(self::dropout),
        offsets: or_default(self::offsets),
        rotary_interleaved: or_default(flag),
        f32_output: or_default(flag),
        batch_invariant: or_default(flag),
        accumulate: or_default(flag),
        bias_gradient: or_default(flag),
        shared_prefix: or_default(flag),
        max_query_len: optional(size),
        max_key_len: optional(size),
        splits: optional(count),
    }
}

fn alignment(name: &'static str, value: &JsValue) -> Result<Alignment> {
    choice(name, value, &[("bottom_right", Alignment::BottomRight), ("top_left", Alignment::TopLeft)])
}

fn window(name: &'static str, value: &JsValue) -> Result<Window> {
    let [left, right] = fields(name, value, ["left", "right"])?;
    Ok(Window { left: left.optional(count)?, right: right.optional(count)? })
}

fn block_size(name: &'static str, value: &JsValue) -> Result<[u32; 2]> {
    match sizes(name, value)?[..] {
        [queries, keys] => Ok([queries as u32, keys as u32]),
        _ => Err(wrong(name, value, "[queries, keys]")),
    }
}

fn dropout(name: &'static str, value: &JsValue) -> Result<Dropout> {
    let [probability, seed] = fields(name, value, ["probability", "seed"])?;
    let wide = |name, value: &JsValue| {
        let seed = u64::try_from(value.clone()).or_else(|_| count(name, value).map(u64::from));
        seed.map_err(|_| wrong(name, value, "a whole number below 2^32, or a BigInt below 2^64"))
    };
    Ok(Dropout { probability: probability.required(number)?, seed: seed.required(wide)? })
}

fn offsets(name: &'static str, value: &JsValue) -> Result<Offsets> {
    let [query, key, head] = fields(name, value, ["query", "key", "head"])?.map(|field| field.or_default(count));
    Ok(Offsets { query: query?, key: key?, head: head? })
}
