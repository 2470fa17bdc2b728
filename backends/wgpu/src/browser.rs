//! What a browser tells of its GPU, and wgpu does not pass on.

use js_sys::wasm_bindgen::{JsCast, JsValue};
use js_sys::{Reflect, Set};
use wgpu::{AdapterInfo, DeviceType, Features};

use crate::profile::NVIDIA;

/// Browsers hide a GPU's name and kind, and give its maker only in words.
pub(crate) fn with_vendor(info: AdapterInfo, device: &wgpu::Device) -> AdapterInfo {
    match device.as_webgpu().map(|device| device.adapter_info().vendor()).as_deref() {
        Some("nvidia") => AdapterInfo { vendor: NVIDIA, device_type: DeviceType::DiscreteGpu, ..info },
        _ => info,
    }
}

/// The kernels' subgroup code needs the built-in `subgroup_id`, which browsers gained later than subgroups.
pub(crate) fn usable(features: Features) -> Features {
    let path = ["navigator", "gpu", "wgslLanguageFeatures"];
    let language = path.into_iter().try_fold(JsValue::from(js_sys::global()), |at, key| Reflect::get(&at, &key.into()));
    let known =
        language.is_ok_and(|names| names.is_object() && names.unchecked_ref::<Set>().has(&"subgroup_id".into()));
    if known { features } else { features - Features::SUBGROUP }
}
