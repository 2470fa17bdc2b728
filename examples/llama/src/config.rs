//! A model's `config.json`.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

/// A model's sizes.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) vocabulary: usize,
    pub(crate) epsilon: f32,
    pub(crate) rope_theta: f64,
    pub(crate) tied: bool,
    pub(crate) end_tokens: Vec<u64>,
}

impl Config {
    /// Reads the file as transformers 4 or 5 writes it, and refuses a model that the shaders would get wrong.
    pub fn parse(text: &str) -> Result<Self> {
        let file: Value = serde_json::from_str(text).context("config.json is not JSON")?;
        let given = |path: &str| file.pointer(&format!("/{path}")).filter(|value| !value.is_null());
        let kind = &file["model_type"];
        ensure!(kind == "llama", "config.json has `model_type` {kind}, and only \"llama\" models run here");
        for (path, only) in [
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
            ("rope_scaling", json!(null)),
            ("rope_parameters/rope_type", json!("default")),
        ] {
            let found = given(path).unwrap_or(&only);
            ensure!(*found == only, "config.json has `{path}` {found}, and only {only} runs here");
        }
        let size = |name: &str, default: Option<usize>| {
            let size = given(name).map_or(default, |value| value.as_u64().and_then(|size| size.try_into().ok()));
            size.filter(|size| (1..=1 << 18).contains(size))
                .with_context(|| format!("config.json needs a `{name}` from 1 to 262,144"))
        };
        let number = |path: &str| given(path).and_then(Value::as_f64);
        let (hidden, heads, ends) =
            (size("hidden_size", None)?, size("num_attention_heads", None)?, &file["eos_token_id"]);
        let config = Config {
            hidden,
            intermediate: size("intermediate_size", None)?,
            layers: size("num_hidden_layers", None)?,
            heads,
            kv_heads: size("num_key_value_heads", Some(heads))?,
            head_dim: size("head_dim", Some(hidden / heads))?,
            vocabulary: size("vocab_size", None)?,
            epsilon: number("rms_norm_eps").unwrap_or(1e-6) as f32,
            rope_theta: number("rope_parameters/rope_theta").or(number("rope_theta")).unwrap_or(1e4),
            tied: file["tie_word_embeddings"] == true,
            end_tokens: ends
                .as_array()
                .map_or(std::slice::from_ref(ends), |ends| ends)
                .iter()
                .flat_map(Value::as_u64)
                .collect(),
        };
        ensure!(
            [config.hidden, config.intermediate, config.head_dim].iter().all(|size| size.is_multiple_of(8)),
            "config.json needs a `hidden_size`, an `intermediate_size` and a `head_dim` that are multiples of 8"
        );
        Ok(config)
    }
}
