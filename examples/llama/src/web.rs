//! The model for JavaScript.

use js_sys::{Function, Promise, Uint8Array};
use tilefold::Device;
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

use crate::{Config, Model, Step};

fn thrown(error: impl Into<anyhow::Error>) -> JsError {
    JsError::new(&format!("{:#}", error.into()))
}

/// A device, which can be watched before there is a model on it.
#[wasm_bindgen]
pub struct Gpu(Device);

#[wasm_bindgen]
impl Gpu {
    pub async fn open() -> Result<Gpu, JsError> {
        Device::wgpu_async().await.map(Gpu).map_err(thrown)
    }

    #[wasm_bindgen(unchecked_return_type = "GPUDevice")]
    pub fn device(&self) -> JsValue {
        self.0.as_wgpu().and_then(|backend| backend.device().as_webgpu()).cloned().into()
    }

    pub async fn load(
        &self,
        config: &str,
        pages: usize,
        size: f64,
        #[wasm_bindgen(unchecked_param_type = "(start: number, end: number) => Promise<ArrayBuffer>")] read: Function,
    ) -> Result<Llama, JsError> {
        let read = async |range: std::ops::Range<u64>| {
            let asked = read.call2(&JsValue::NULL, &(range.start as f64).into(), &(range.end as f64).into());
            let bytes = async { JsFuture::from(Promise::from(asked?)).await }.await;
            bytes
                .map(|bytes| Uint8Array::new(&bytes).to_vec())
                .map_err(|_| anyhow::anyhow!("model.safetensors could not be read"))
        };
        Model::load(&self.0, Config::parse(config).map_err(thrown)?, pages, size as u64, read)
            .await
            .map(Llama)
            .map_err(thrown)
    }
}

#[wasm_bindgen]
pub struct Llama(Model);

#[wasm_bindgen]
impl Llama {
    pub fn begin(&mut self, prompt: &[u32]) -> Result<(), JsError> {
        self.0.begin(prompt).map_err(thrown)
    }

    #[wasm_bindgen(unchecked_return_type = "number | 'reading' | 'end' | 'full'")]
    pub async fn step(&mut self) -> Result<JsValue, JsError> {
        Ok(match self.0.step().await.map_err(thrown)? {
            Step::Token(token) => token.into(),
            Step::Reading => "reading".into(),
            Step::End => "end".into(),
            Step::Full => "full".into(),
        })
    }

    pub fn cached(&self) -> Result<usize, JsError> {
        self.0.cached().map_err(thrown)
    }

    #[wasm_bindgen(js_name = blockTable)]
    pub fn block_table(&self) -> Result<Vec<i32>, JsError> {
        self.0.block_table().map_err(thrown)
    }
}

#[wasm_bindgen(js_name = chatPrompt)]
pub fn chat_prompt(tokenizer_config: &str, template: Option<String>, question: &str) -> Result<String, JsError> {
    crate::chat_prompt(tokenizer_config, template.as_deref(), question).map_err(thrown)
}
