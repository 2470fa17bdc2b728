//! Devices and plans.

use js_sys::{Promise, Uint8Array};
use tilefold::{Device, Operation, Plan, Problem, Result, Stage, portable};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::future_to_promise;

use crate::options;
use crate::tensor::{RawTensor, RawTensors, host};
use crate::values::{self, Thrown, choice, object};

type Pending = std::pin::Pin<Box<dyn Future<Output = Result<JsValue>>>>;

fn settle(outcome: Pending) -> Promise {
    future_to_promise(async { outcome.await.map_err(|error| Thrown::from(error).into()) })
}

pub fn promise<T: Into<JsValue>>(outcome: impl Future<Output = Result<T>> + 'static) -> Promise {
    settle(Box::pin(async { outcome.await.map(Into::into) }))
}

/// Makes calls now, so that they keep their order among the caller's own, and settles once the browser has checked them.
pub fn checked<T: Into<JsValue>>(device: &Device, calls: impl FnOnce() -> Result<T>) -> Promise {
    let calls = || calls().map(Into::into);
    match device.as_wgpu() {
        Some(backend) => settle(Box::pin(portable::Watch::start(backend.device()).finish(calls()))),
        None => settle(Box::pin(std::future::ready(calls()))),
    }
}

#[wasm_bindgen]
pub struct RawDevice(Device);

#[wasm_bindgen]
impl RawDevice {
    pub async fn open() -> Result<RawDevice, Thrown> {
        Ok(RawDevice(Device::wgpu_async().await?))
    }

    pub fn reference() -> RawDevice {
        RawDevice(Device::reference())
    }

    #[wasm_bindgen(unchecked_return_type = "GPUDevice | undefined")]
    pub fn gpu(&self) -> JsValue {
        self.0.as_wgpu().and_then(|backend| backend.device().as_webgpu()).cloned().into()
    }

    #[wasm_bindgen(unchecked_return_type = "Promise<RawTensor>")]
    pub fn zeros(&self, shape: &JsValue, dtype: &JsValue) -> Promise {
        checked(&self.0, || {
            self.0.zeros(&values::contiguous(values::dtype(dtype)?, shape)?).map(|tensor| self.own(tensor))
        })
    }

    #[wasm_bindgen(unchecked_return_type = "Promise<RawTensor>")]
    pub fn upload(&self, bytes: &Uint8Array, held: &JsValue, shape: &JsValue, dtype: &JsValue) -> Promise {
        checked(&self.0, || {
            let layout = values::contiguous(values::dtype(dtype)?, shape)?;
            self.0.upload(&host(bytes, held, &layout)?).map(|tensor| self.own(tensor))
        })
    }

    #[wasm_bindgen(unchecked_return_type = "Promise<RawPlan>")]
    pub fn plan(&self, operation: &JsValue, tensors: RawTensors, options: &JsValue) -> Promise {
        use Operation::*;
        let operations = [
            ("forward", Forward),
            ("backward", Backward),
            ("merge", Merge),
            ("write_cache", WriteCache),
            ("copy_pages", CopyPages),
        ];
        checked(&self.0, || {
            let layouts = tensors.all().map(|tensor| tensor.layout().clone());
            let problem =
                Problem::new(choice("operation", operation, &operations)?, layouts, &options::read(options)?)?;
            self.0.plan(&problem).map(RawPlan)
        })
    }

    #[wasm_bindgen(unchecked_return_type = "Promise<void>")]
    pub fn check(&self) -> Promise {
        let device = self.0.clone();
        promise(async move { device.check_async().await.map(|()| JsValue::UNDEFINED) })
    }

    fn own(&self, tensor: tilefold::Tensor) -> RawTensor {
        RawTensor::new(&self.0, tensor)
    }
}

#[wasm_bindgen]
pub struct RawPlan(Plan);

#[wasm_bindgen]
impl RawPlan {
    pub fn choice(&self) -> JsValue {
        let choice = self.0.choice();
        let tile = choice.tile.map(|tile| object([("rows", tile.rows().into()), ("keys", tile.keys.into())]));
        object([
            ("kernels", choice.to_string().into()),
            ("tile", tile.into()),
            ("launches", choice.launches.into()),
            ("workspace_bytes", (choice.workspace_bytes as f64).into()),
        ])
    }

    pub fn written(&self) -> Vec<String> {
        self.0.problem().written().iter().map(|role| role.name().into()).collect()
    }

    /// Settles to the results that it had to allocate.
    #[wasm_bindgen(unchecked_return_type = "Promise<Record<string, RawTensor>>")]
    pub fn run(&self, stage: &JsValue, given: RawTensors) -> Promise {
        let stages = [("all", Stage::All), ("prepare", Stage::Prepare), ("compute", Stage::Compute)];
        let device = self.0.device();
        checked(device, || {
            let (stage, tensors) = (choice("stage", stage, &stages)?, self.0.complete(&given.all())?);
            self.0.run(stage, &tensors.as_ref())?;
            let made = tensors.iter().filter(|(role, _)| !given.has(*role));
            Ok(object(made.map(|(role, tensor)| (role.name(), RawTensor::new(device, tensor.clone()).into()))))
        })
    }
}
