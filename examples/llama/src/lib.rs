//! A Llama-shaped language model around tilefold's attention: SmolLM2, say.
//!
//! tilefold rotates, appends and attends on a paged cache. Two small shaders do the rest, in the same compute pass.
//! Weights stay in their file's dtype, and everything else is f32.

mod attention;
mod chat;
mod config;
mod layers;
mod model;
#[cfg(target_family = "wasm")]
mod web;
mod weights;

pub use chat::chat_prompt;
pub use config::Config;
pub use model::{Model, Step};

/// The most prompt tokens that one step reads.
pub const CHUNK: usize = 32;
/// The tokens on one page of the cache.
pub const PAGE_SIZE: usize = 16;
