//! Finding adapters, and what plans need to know of a device.

use tilefold_core::{Error, Result};
use tilefold_shaders::{Abilities, Subgroups};
use wgpu::{AdapterInfo, CooperativeScalarType, DeviceType, Features};

#[cfg(not(target_family = "wasm"))]
const NO_ADAPTER: &str = "no GPU driver was found for Vulkan, Metal or DX12. Install your GPU vendor's driver; on \
    Linux also the Vulkan loader (libvulkan1), and mesa-vulkan-drivers for AMD, Intel or software rendering";
#[cfg(target_family = "wasm")]
const NO_ADAPTER: &str = "this browser offers no WebGPU adapter. Use a current browser with hardware acceleration on, and \
    load the page over HTTPS or from localhost";

pub(crate) const NVIDIA: u32 = 0x10de;

const MATRIX_FEATURES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
    .union(Features::SHADER_F16)
    .union(Features::SUBGROUP)
    .union(Features::SUBGROUP_BARRIER);

/// wgpu does not say how many multiprocessors a GPU has. These are the ones known by name.
const PROCESSORS: &[(&str, u32)] = &[
    ("H100 PCIe", 114),
    ("H100", 132),
    ("H200", 132),
    ("A100", 108),
    ("L40", 142),
    ("RTX 4090", 128),
    ("RTX 5090", 170),
];

/// This machine's adapters, best first; at least one. `WGPU_BACKEND` narrows the search.
pub async fn adapters() -> Result<Vec<wgpu::Adapter>> {
    // Debug builds would otherwise ask for validation layers and unoptimised shaders.
    let plain = wgpu::InstanceDescriptor {
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let instance = wgpu::Instance::new(plain.with_env());
    let adapters = if cfg!(target_family = "wasm") {
        // A browser shows one adapter, and unless asked it is a laptop's slower one.
        let power_preference = wgpu::PowerPreference::HighPerformance;
        let wanted = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        Vec::from_iter(instance.request_adapter(&wanted).await)
    } else {
        let mut adapters = instance.enumerate_adapters(wgpu::Backends::PRIMARY).await;
        let ranks = [
            DeviceType::DiscreteGpu,
            DeviceType::IntegratedGpu,
            DeviceType::VirtualGpu,
            DeviceType::Other,
            DeviceType::Cpu,
        ];
        adapters.sort_by_key(|adapter| ranks.iter().position(|&kind| kind == adapter.get_info().device_type));
        adapters
    };
    if adapters.is_empty() { Err(Error::Unavailable(NO_ADAPTER.into())) } else { Ok(adapters) }
}

/// The features and limits with which tilefold is fastest on an adapter. Add your own to them.
pub fn device_descriptor(adapter: &wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> {
    let (info, mut offered) = (adapter.get_info(), adapter.features());
    // lavapipe offers matrices at every vector width, but with other than 8 lanes it refuses them or crashes.
    if info.device_type == DeviceType::Cpu && info.subgroup_min_size != 8 {
        offered.remove(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
    }
    wgpu::DeviceDescriptor {
        label: Some("tilefold"),
        required_features: offered
            & (MATRIX_FEATURES | Features::TIMESTAMP_QUERY | Features::MEMORY_DECORATION_COHERENT),
        required_limits: adapter.limits(),
        // SAFETY: cooperative matrices are the one experimental feature, and are tried on a known problem before use.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        ..Default::default()
    }
}

/// What plans need to know of a device.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// What shaders may use.
    pub abilities: Abilities,
    /// The device's limits.
    pub limits: wgpu::Limits,
    /// Multiprocessors, or a guess at them.
    pub processors: u32,
    /// The arithmetic that a multiprocessor of the `core` family finishes well within a watchdog's period.
    pub flops_per_processor: f64,
    /// Whether a thread can have about 250 registers, as on NVIDIA GPUs.
    pub many_registers: bool,
}

impl Profile {
    /// A GPU that is known only by its abilities and limits.
    pub fn new(abilities: Abilities, limits: wgpu::Limits) -> Self {
        Profile { abilities, limits, processors: 16, flops_per_processor: 2e9, many_registers: false }
    }

    /// The profile of a device that was opened on `adapter`.
    pub fn of(adapter: &wgpu::Adapter, device: &wgpu::Device) -> Self {
        let (info, features) = (adapter.get_info(), device.features());
        #[cfg(target_family = "wasm")]
        let (info, features) = (crate::browser::with_vendor(info, device), crate::browser::usable(features));
        let metal = info.backend == wgpu::Backend::Metal;
        let multiplies = |side: &u32| {
            adapter.cooperative_matrix_properties().iter().any(|shape| {
                [shape.m_size, shape.n_size, shape.k_size] == [*side; 3]
                    && (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            })
        };
        let matrix = [16, 8].into_iter().find(multiplies).filter(|_| features.contains(MATRIX_FEATURES));
        // wgpu gives every Metal device the range 4 to 64, but those with matrices always run 32 wide.
        let (least, most) =
            if metal && matrix.is_some() { (32, 32) } else { (info.subgroup_min_size, info.subgroup_max_size) };
        let abilities = Abilities {
            subgroups: features.contains(Features::SUBGROUP).then_some(Subgroups { least, most }),
            matrix: matrix.filter(|&side| side <= least && least == most),
            scalar_arrays: metal,
            software: info.device_type == DeviceType::Cpu,
            // Metal's storage barrier orders memory only within a workgroup.
            coherent: !metal
                && features.contains(Features::MEMORY_DECORATION_COHERENT)
                && device.limits().max_storage_buffers_per_shader_stage
                    > wgpu::Limits::default().max_storage_buffers_per_shader_stage,
            browser: info.backend == wgpu::Backend::BrowserWebGpu,
        };
        let plain = Profile { many_registers: info.vendor == NVIDIA, ..Profile::new(abilities, device.limits()) };
        match size(&info) {
            Some((processors, flops_per_processor)) => Profile { processors, flops_per_processor, ..plain },
            None => plain,
        }
    }
}

/// The multiprocessors of a GPU that is not a small one, and their budget.
fn size(info: &AdapterInfo) -> Option<(u32, f64)> {
    let known = PROCESSORS.iter().find(|(name, _)| info.name.contains(name));
    known.map(|&(_, processors)| (processors, 4e10)).or(match info.device_type {
        DeviceType::DiscreteGpu => Some((64, 1e10)),
        DeviceType::Cpu => Some((8, f64::INFINITY)),
        _ => (info.backend == wgpu::Backend::Metal).then_some((32, 1e10)),
    })
}
