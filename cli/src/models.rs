//! The attention shapes of published models, from their configurations in LitGPT, transformers and diffusers.
//! Only the heads and windows are exact: the lengths are ranges that such a model is run at.

pub struct Model {
    pub name: &'static str,
    /// Query heads, KV heads and the head dimension.
    pub heads: [u32; 3],
    pub kind: Kind,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// Causal, with a cache. Some or all of its layers may see only a `window` of keys.
    Decoder { context: u32, window: Option<u32> },
    /// Unmasked, over a range of tokens. Its `cross` layers attend to that many keys of another sequence.
    Encoder { tokens: [u32; 2], cross: Option<u32> },
}

const fn decoder(name: &'static str, heads: [u32; 3], context: u32, window: Option<u32>) -> Model {
    Model { name, heads, kind: Kind::Decoder { context, window } }
}

const fn encoder(name: &'static str, heads: [u32; 3], tokens: [u32; 2], cross: Option<u32>) -> Model {
    Model { name, heads, kind: Kind::Encoder { tokens, cross } }
}

pub const MODELS: &[Model] = &[
    // Language
    decoder("gpt2", [12, 12, 64], 1024, None),
    decoder("smollm2-135m", [9, 3, 64], 8192, None),
    decoder("llama2-7b", [32, 32, 128], 4096, None),
    decoder("llama3.2-1b", [32, 8, 64], 131_072, None),
    decoder("llama3.2-3b", [24, 8, 128], 131_072, None),
    decoder("llama3.1-8b", [32, 8, 128], 131_072, None),
    decoder("llama3.1-70b", [64, 8, 128], 131_072, None),
    decoder("llama3.1-405b", [128, 8, 128], 131_072, None),
    decoder("mistral-7b", [32, 8, 128], 32_768, Some(4096)),
    decoder("qwen2.5-0.5b", [14, 2, 64], 32_768, None),
    decoder("qwen2.5-7b", [28, 4, 128], 131_072, None),
    decoder("qwen3-235b", [64, 4, 128], 40_960, None),
    decoder("gemma2-9b", [16, 8, 256], 8192, Some(4096)),
    decoder("gemma3-1b", [4, 1, 256], 32_768, Some(512)),
    decoder("gemma3-4b", [8, 4, 256], 131_072, Some(1024)),
    decoder("gemma3-27b", [32, 16, 128], 131_072, Some(1024)),
    decoder("gpt-oss-20b", [64, 8, 64], 131_072, Some(128)),
    decoder("phi2", [32, 32, 80], 2048, None),
    decoder("phi3-mini", [32, 32, 96], 4096, Some(2048)),
    decoder("phi4", [40, 10, 128], 16_384, None),
    decoder("falcon-7b", [71, 1, 64], 2048, None),
    encoder("bert-base", [12, 12, 64], [3, 512], None),
    // Vision
    encoder("vit-base", [12, 12, 64], [197, 197], None),
    encoder("siglip-so400m", [16, 16, 72], [729, 729], None),
    encoder("qwen2-vl-vision", [16, 16, 80], [64, 16_384], None),
    // Audio
    encoder("whisper-tiny", [6, 6, 64], [1500, 1500], None),
    encoder("wav2vec2-base", [12, 12, 64], [49, 1749], None),
    decoder("musicgen-small", [16, 16, 64], 2048, None),
    encoder("stable-audio", [24, 12, 64], [1025, 1025], Some(130)),
    // Diffusion
    encoder("sd1-top", [8, 8, 40], [4096, 4096], Some(77)),
    encoder("sd1-bottom", [8, 8, 160], [64, 256], Some(77)),
    encoder("pixart", [16, 16, 72], [1024, 4096], Some(120)),
    encoder("flux", [24, 24, 128], [1536, 4608], None),
    encoder("cogvideox-2b", [30, 30, 64], [17_776, 17_776], None),
    encoder("wan-14b", [40, 40, 128], [1560, 32_760], Some(512)),
];
