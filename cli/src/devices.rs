//! Which devices the flags ask for.

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use tilefold::{CudaBackend, Device, Error, Family, WgpuBackend, portable};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum BackendName {
    Auto,
    Cuda,
    Wgpu,
    Reference,
}

#[derive(Args)]
pub struct Selection {
    /// Where to run; auto takes the first of cuda, wgpu and reference that can
    #[arg(long, global = true, default_value = "auto")]
    pub backend: BackendName,
    /// Force a kernel family: core, matrix, mma or hopper
    #[arg(long, global = true, value_name = "FAMILY")]
    pub kernels: Option<Family>,
}

/// Something made on the first device that could, and why each better one could not.
pub struct Chosen<T> {
    pub device: Device,
    pub made: T,
    pub passed_over: Vec<String>,
}

impl Selection {
    /// The backends to try, best first.
    pub fn backends(&self) -> Vec<BackendName> {
        use BackendName::*;
        match (self.backend, self.kernels) {
            (Auto, None) => vec![Cuda, Wgpu, Reference],
            (Auto, Some(Family::Core | Family::Matrix)) => vec![Wgpu],
            (Auto, Some(_)) => vec![Cuda],
            (named, _) => vec![named],
        }
    }

    /// Tries `make` on the best device of each backend. Only a backend that is missing or unable is passed over.
    pub fn first<T>(&self, make: impl Fn(&Device) -> tilefold::Result<T>) -> Result<Chosen<T>> {
        let mut passed_over = Vec::new();
        for backend in self.backends() {
            let device = match backend {
                BackendName::Cuda => Device::cuda(0),
                BackendName::Wgpu => Device::wgpu(),
                _ => Ok(Device::reference()),
            };
            match device.and_then(|device| Ok((make(&device)?, device))) {
                Ok((made, device)) => return Ok(Chosen { device, made, passed_over }),
                Err(Error::Unavailable(why) | Error::Unsupported(why)) => passed_over.push(why),
                Err(error) => return Err(error.into()),
            }
        }
        Err(anyhow!(passed_over.join("; ")))
    }

    /// Every GPU of the chosen backends, or why it cannot be used.
    pub fn gpus(&self) -> Vec<tilefold::Result<Device>> {
        let of = |backend: BackendName| -> tilefold::Result<Vec<_>> {
            Ok(match backend {
                BackendName::Cuda => (0..CudaBackend::count()?).map(Device::cuda).collect(),
                BackendName::Wgpu => {
                    let open = |adapter| pollster::block_on(WgpuBackend::open(adapter)).map(Device::from);
                    pollster::block_on(portable::adapters())?.iter().map(open).collect()
                }
                _ => Vec::new(),
            })
        };
        self.backends().into_iter().flat_map(|backend| of(backend).unwrap_or_else(|error| vec![Err(error)])).collect()
    }
}

/// Whether a device is the CPU, as the reference or behind a software driver.
pub fn is_software(device: &Device) -> bool {
    let emulated =
        |backend: &WgpuBackend| backend.device().adapter_info().device_type == tilefold::wgpu::DeviceType::Cpu;
    device.as_wgpu().map_or(device.as_cuda().is_none(), emulated)
}
