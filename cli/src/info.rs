//! `tilefold info`.

use std::io::Write;

use anyhow::Result;
use tilefold::Device;
use tilefold::cuda::Compiler;

use crate::devices::Selection;

pub fn main(selection: &Selection, out: &mut impl Write) -> Result<()> {
    writeln!(out, "tilefold {} on {} {}", env!("CARGO_PKG_VERSION"), std::env::consts::OS, std::env::consts::ARCH)?;
    for gpu in selection.gpus() {
        match gpu {
            Ok(device) => describe(&device, out)?,
            Err(why) => writeln!(out, "\nUnavailable: {why}")?,
        }
    }
    Ok(())
}

pub fn describe(device: &Device, out: &mut impl Write) -> Result<()> {
    let families: Vec<_> = device.families().iter().map(ToString::to_string).collect();
    let mut facts = vec![("kernels", families.join(", "))];
    if let Some(gpu) = device.as_cuda().map(|backend| backend.gpu()) {
        facts.extend([
            ("multiprocessors", gpu.processors.to_string()),
            ("shared memory", format!("{} KiB", gpu.shared_bytes >> 10)),
            ("NVRTC", Compiler::require_nvrtc().map_or_else(|why| why.to_string(), |()| "found".into())),
            ("kernel cache", Compiler::default().directory().map_or("none".into(), |path| path.display().to_string())),
        ]);
    }
    if let Some(backend) = device.as_wgpu() {
        let (info, profile) = (backend.device().adapter_info(), backend.profile());
        facts.extend([
            ("driver", format!("{} {} ({:?})", info.driver, info.driver_info, info.device_type)),
            (
                "subgroups",
                profile
                    .abilities
                    .subgroups
                    .map_or("none".into(), |widths| format!("{} to {} wide", widths.least, widths.most)),
            ),
            ("matrices", profile.abilities.matrix.map_or("none".into(), |side| format!("{side}x{side}, f16 into f32"))),
            ("workgroup memory", format!("{} KiB", profile.limits.max_compute_workgroup_storage_size >> 10)),
            ("largest binding", format!("{} MiB", profile.limits.max_storage_buffer_binding_size >> 20)),
        ]);
    }
    writeln!(out, "\n{device}")?;
    Ok(facts.iter().try_for_each(|(name, value)| writeln!(out, "  {name:18}{value}"))?)
}
