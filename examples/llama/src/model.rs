//! The model, one step at a time.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tilefold::portable::Watch;
use tilefold::{Device, PagePool, Role, SequenceId, Stage, WgpuBackend, wgpu};

use crate::attention::Attention;
use crate::layers::{Kind, Layer, Layers};
use crate::weights::Weights;
use crate::{CHUNK, Config, PAGE_SIZE};

/// What a step came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It read a chunk of the prompt, and there is more.
    Reading,
    /// The answer's next token, which is the likeliest one.
    Token(u32),
    /// The model has ended its answer.
    End,
    /// The cache has no room for another token.
    Full,
}

/// A model on a device, with a cache for one conversation.
pub struct Model {
    device: Device,
    config: Config,
    attention: Attention,
    embedding: Layer,
    /// Each block's layer before attention, and its three after.
    blocks: Vec<[Layer; 4]>,
    head: Layer,
    tokens: wgpu::Buffer,
    logits: wgpu::Buffer,
    pool: PagePool,
    pages: usize,
    sequence: SequenceId,
    /// The tokens that are not yet in the cache.
    pending: Vec<u32>,
}

fn backend(device: &Device) -> Result<&WgpuBackend> {
    device.as_wgpu().context("the model's shaders need a wgpu device")
}

impl Model {
    /// Loads a `model.safetensors` of `size` bytes, whose ranges `read` fetches, and makes a cache of `pages` pages.
    pub async fn load(
        device: &Device,
        config: Config,
        pages: usize,
        size: u64,
        read: impl AsyncFnMut(Range<u64>) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let (backend, Config { hidden, intermediate, head_dim, vocabulary, .. }) = (backend(device)?, config.clone());
        let (queries, keys) = (config.heads * head_dim, config.kv_heads * head_dim);
        let mut file = Weights::open(backend, size, read).await?;
        let table = file.matrix(&[("model.embed_tokens".into(), vocabulary)], hidden).await?;
        let mut blocks = Vec::new();
        for block in 0..config.layers {
            let name = |part: &str| format!("model.layers.{block}.{part}");
            let own = |part: &str, rows: usize| (name(&format!("self_attn.{part}_proj")), rows);
            let mlp = |part: &str, rows: usize| (name(&format!("mlp.{part}_proj")), rows);
            let matrices = [
                file.matrix(&[own("q", queries), own("k", keys), own("v", keys)], hidden).await?,
                file.matrix(&[own("o", hidden)], queries).await?,
                file.matrix(&[mlp("gate", intermediate), mlp("up", intermediate)], hidden).await?,
                file.matrix(&[mlp("down", hidden)], intermediate).await?,
            ];
            let first = file.gains(&name("input_layernorm"), hidden).await?;
            blocks.push((matrices, [first, file.gains(&name("post_attention_layernorm"), hidden).await?]));
        }
        let last_gains = file.gains("model.norm", hidden).await?;
        let untied =
            if config.tied { None } else { Some(file.matrix(&[("lm_head".into(), vocabulary)], hidden).await?) };

        let assemble = || {
            let attention = Attention::new(backend, &config, pages)?;
            let words = |count: usize| backend.allocate(4 * count as u64);
            let (tokens, logits) = (words(CHUNK)?, words(vocabulary)?);
            let (stream, inner) = (&words(CHUNK * hidden)?, &words(CHUNK * intermediate)?);
            let (qkv, attended) = (attention.buffer(Role::Q)?, attention.buffer(Role::Out)?);
            let mut layers = Layers::new(backend.device(), attention.buffer(Role::CuSeqlensQ)?, config.epsilon);
            let embedding = layers.layer(Kind::Embedding, &table, None, [&tokens, stream])?;
            let head =
                layers.layer(Kind::Head, untied.as_ref().unwrap_or(&table), Some(&last_gains), [stream, &logits])?;
            let blocks = blocks.iter().map(|([into, out, up, down], [first, second])| {
                Ok([
                    layers.layer(Kind::Normed, into, Some(first), [stream, qkv])?,
                    layers.layer(Kind::Residual, out, None, [attended, stream])?,
                    layers.layer(Kind::Gated, up, Some(second), [stream, inner])?,
                    layers.layer(Kind::Residual, down, None, [inner, stream])?,
                ])
            });
            let blocks = blocks.collect::<tilefold::Result<_>>()?;
            let mut pool = PagePool::new(pages, PAGE_SIZE)?;
            let (device, config, sequence) = (device.clone(), config.clone(), pool.allocate(0)?);
            Ok(Model {
                device,
                config,
                attention,
                embedding,
                blocks,
                head,
                tokens,
                logits,
                pool,
                pages,
                sequence,
                pending: vec![],
            })
        };
        Ok(Watch::start(backend.device()).finish(assemble()).await?)
    }

    /// Frees the cache, and starts on a prompt.
    pub fn begin(&mut self, prompt: &[u32]) -> Result<()> {
        let (room, vocabulary) = (self.pages * PAGE_SIZE, self.config.vocabulary);
        ensure!(!prompt.is_empty(), "the prompt is empty");
        ensure!(prompt.len() <= room, "the prompt has {} tokens, and the cache holds {room}", prompt.len());
        ensure!(
            prompt.iter().all(|&token| (token as usize) < vocabulary),
            "the tokenizer gave a token past the model's {vocabulary}, so the two do not belong together"
        );
        self.pool.free(self.sequence)?;
        (self.sequence, self.pending) = (self.pool.allocate(0)?, prompt.to_vec());
        Ok(())
    }

    /// The tokens in the cache.
    pub fn cached(&self) -> Result<usize> {
        Ok(self.pool.tokens(self.sequence)?)
    }

    /// The conversation's pages in order, padded with -1.
    pub fn block_table(&self) -> Result<Vec<i32>> {
        Ok(self.pool.block_table(&[self.sequence], self.pages)?)
    }

    /// Runs the model on the next chunk of the prompt, or on the answer's last token.
    pub async fn step(&mut self) -> Result<Step> {
        let (count, cached) = (self.pending.len().min(CHUNK), self.cached()?);
        if count == 0 {
            return Ok(Step::End);
        }
        match self.pool.extend(self.sequence, count) {
            Err(tilefold::Error::PoolFull { .. }) => return Ok(Step::Full),
            extended => extended?,
        };
        let (tokens, table) = (Vec::from_iter(self.pending.drain(..count)), self.block_table()?);
        let backend = backend(&self.device)?;
        Watch::start(backend.device()).finish(self.submit(backend, &tokens, cached, &table)).await?;
        if !self.pending.is_empty() {
            backend.check_status().await?;
            return Ok(Step::Reading);
        }
        let logits: Vec<f32> = bytemuck::pod_collect_to_vec(&backend.read(&self.logits, 0, self.logits.size()).await?);
        ensure!(
            logits.iter().all(|logit| logit.is_finite()),
            "the model's output is not finite, so its weights are damaged"
        );
        let token = (0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
        if self.config.end_tokens.contains(&(token as u64)) {
            return Ok(Step::End);
        }
        self.pending.push(token as u32);
        Ok(Step::Token(token as u32))
    }

    /// The whole model goes into one compute pass.
    fn submit(&self, backend: &WgpuBackend, tokens: &[u32], cached: usize, table: &[i32]) -> tilefold::Result<()> {
        let count = tokens.len();
        backend.write(&self.tokens, 0, bytemuck::cast_slice(tokens))?;
        self.attention.describe(backend, count, cached, table)?;
        backend.submit(|encoder| {
            let pass = &mut encoder.begin_compute_pass(&Default::default());
            self.embedding.record(count, pass);
            self.attention.record(backend, Stage::Prepare, 0, count, pass)?;
            for (block, [before, after @ ..]) in self.blocks.iter().enumerate() {
                before.record(count, pass);
                self.attention.record(backend, Stage::Compute, block, count, pass)?;
                after.iter().for_each(|layer| layer.record(count, pass));
            }
            if self.pending.is_empty() {
                self.head.record(count, pass);
            }
            Ok(())
        })
    }
}
