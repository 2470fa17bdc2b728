//! Answers a question with a model from a folder, on the best wgpu device.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result};
use clap::Parser;
use tilefold::Device;
use tilefold_llama::{Config, Model, PAGE_SIZE, Step, chat_prompt};
use tokenizers::{DecodeOptions, EncodeOptions};

#[derive(Parser)]
#[command(about = "Answers a question with a Llama-shaped model, always taking the likeliest token")]
struct Arguments {
    /// A folder with config.json, model.safetensors, tokenizer.json and tokenizer_config.json
    folder: PathBuf,
    /// What to ask
    question: String,
    /// The most tokens of the answer
    #[arg(long, default_value_t = 256)]
    tokens: u16,
    /// Print the prompt's and the answer's token ids instead of text
    #[arg(long)]
    ids: bool,
}

fn main() -> Result<()> {
    let Arguments { folder, question, tokens, ids } = Arguments::parse();
    let missing = |name: &str| format!("cannot read {}", folder.join(name).display());
    let text = |name: &str| fs::read_to_string(folder.join(name)).with_context(|| missing(name));
    let config = Config::parse(&text("config.json")?)?;
    let tokenizer =
        tokenizers::from_str(&text("tokenizer.json")?).map_err(Error::from_boxed).context("tokenizer.json")?;
    let prompt = chat_prompt(&text("tokenizer_config.json")?, text("chat_template.jinja").ok().as_deref(), &question)?;
    let prompt =
        tokenizer.encode(&*prompt, &EncodeOptions::no_specials()).wait().map_err(Error::from_boxed)?[0].ids().to_vec();

    let mut file = File::open(folder.join("model.safetensors")).with_context(|| missing("model.safetensors"))?;
    let (device, size) = (Device::wgpu()?, file.metadata()?.len());
    let read = async |range: std::ops::Range<u64>| {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.seek(SeekFrom::Start(range.start))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    };
    let pages = (prompt.len() + usize::from(tokens)).div_ceil(PAGE_SIZE);
    let mut model = pollster::block_on(Model::load(&device, config, pages, size, read))?;

    model.begin(&prompt)?;
    let mut decoder = tokenizer.decode_stream(Vec::new(), DecodeOptions::default());
    let (mut out, mut answer, mut times) = (std::io::stdout(), Vec::new(), Vec::new());
    while answer.len() < tokens.into() {
        match pollster::block_on(model.step())? {
            Step::Reading => {}
            Step::End | Step::Full => break,
            Step::Token(token) => {
                times.push(Instant::now());
                answer.push(token);
                if let Some(piece) = decoder.step(&[token]).map_err(Error::from_boxed)?.filter(|_| !ids) {
                    write!(out, "{piece}").and_then(|()| out.flush())?;
                }
            }
        }
    }
    if ids { writeln!(out, "{prompt:?}\n{answer:?}") } else { writeln!(out) }?;
    if let [first, .., last] = times[..] {
        let rate = (times.len() - 1) as f64 / (last - first).as_secs_f64();
        eprintln!("{} tokens after a prompt of {}, {rate:.1} a second, on {device}", answer.len(), prompt.len());
    }
    Ok(())
}
