//! A question in the form that a model was tuned on.

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use serde_json::{Value, json};

/// Puts a question into the model's chat template: `chat_template.jinja` if it has that file, or else the one in its
/// `tokenizer_config.json`. A model with neither continues the question as it is.
pub fn chat_prompt(tokenizer_config: &str, template: Option<&str>, question: &str) -> Result<String> {
    let config: Value = serde_json::from_str(tokenizer_config).context("tokenizer_config.json is not JSON")?;
    let Some(template) = template.or(config["chat_template"].as_str()) else { return Ok(question.into()) };
    let token = |name: &str| config[name].get("content").unwrap_or(&config[name]).as_str().unwrap_or_default();
    let values = json!({
        "messages": [{"role": "user", "content": question}],
        "add_generation_prompt": true,
        "bos_token": token("bos_token"),
        "eos_token": token("eos_token"),
    });
    let mut templates = minijinja::Environment::new();
    templates.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    templates.render_str(template, Serde(values)).context("the model's chat template cannot be rendered")
}
