//! The WGSL of every case is valid, fits its device, and translates for Metal and DX12. No GPU is needed.

use std::collections::BTreeMap;

use naga::valid::{Capabilities, ValidationFlags, Validator};
use rayon::prelude::*;
use tilefold::portable::{Abilities, Profile, Subgroups};
use tilefold::{Error, Problem, wgpu};
use tilefold_conformance::{property_cases, table};

fn problems() -> Vec<(String, Problem)> {
    table()
        .into_iter()
        .chain(property_cases(1, 24))
        .map(|entry| (entry.name.clone(), entry.case().problem().unwrap()))
        .collect()
}

/// Calls `translate` on each distinct shader that the cases get on this device, and counts them.
fn each_shader(
    profile: &Profile,
    capabilities: Capabilities,
    translate: impl Fn(&naga::Module, &naga::valid::ModuleInfo) + Sync,
) {
    let mut shaders = BTreeMap::new();
    for (name, problem) in problems() {
        match profile.shaders(&problem) {
            Ok(texts) => shaders.extend(texts.into_iter().map(|text| (text, name.clone()))),
            Err(Error::Unsupported(why)) if problem.options().batch_invariant => eprintln!("{name}: skipped, {why}"),
            Err(error) => panic!("{name}: {error}"),
        }
    }
    assert!(shaders.len() > 100);
    shaders.par_iter().for_each(|(text, name)| {
        let module =
            naga::front::wgsl::parse_str(text).unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(text)));
        let info = Validator::new(ValidationFlags::all(), capabilities)
            .validate(&module)
            .unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(text)));
        let globals = || module.global_variables.iter().map(|(_, global)| global);
        let bytes = globals().filter(|global| global.space == naga::AddressSpace::WorkGroup);
        let bytes: u32 =
            bytes.map(|global| module.types[global.ty].inner.size(module.to_ctx()).next_multiple_of(16)).sum();
        let buffers = globals().filter(|global| matches!(global.space, naga::AddressSpace::Storage { .. })).count();
        assert!(bytes <= profile.limits.max_compute_workgroup_storage_size, "{name} takes {bytes} bytes");
        assert!(buffers <= 8, "{name} binds {buffers} buffers");
        assert!(module.entry_points[0].workgroup_size[0] <= 256);
        translate(&module, &info);
    });
}

fn to_msl(module: &naga::Module, info: &naga::valid::ModuleInfo) {
    let options = naga::back::msl::Options { lang_version: (3, 0), ..Default::default() };
    let (text, translation) = naga::back::msl::write_string(module, info, &options, &Default::default()).unwrap();
    assert!(translation.entry_point_names[0].is_ok() && text.contains("kernel void"));
}

fn to_hlsl(module: &naga::Module, info: &naga::valid::ModuleInfo) {
    let options = naga::back::hlsl::Options { shader_model: naga::back::hlsl::ShaderModel::V6_2, ..Default::default() };
    let mut text = String::new();
    let reflection =
        naga::back::hlsl::Writer::new(&mut text, &options, &Default::default()).write(module, info, None).unwrap();
    assert!(reflection.entry_point_names[0].is_ok() && text.contains("numthreads"));
}

fn with_memory(kib: u32) -> wgpu::Limits {
    wgpu::Limits { max_compute_workgroup_storage_size: kib << 10, ..Default::default() }
}

const WIDE: Option<Subgroups> = Some(Subgroups { least: 32, most: 32 });

#[test]
fn core_needs_no_feature_and_only_default_limits() {
    let profile = Profile::new(Abilities::default(), wgpu::Limits::default());
    each_shader(&profile, Capabilities::empty(), |module, info| {
        to_msl(module, info);
        to_hlsl(module, info);
    });
}

#[test]
fn core_with_subgroups_translates_for_dx12() {
    let abilities = Abilities { subgroups: WIDE, ..Default::default() };
    let profile = Profile { many_registers: true, ..Profile::new(abilities, with_memory(32)) };
    each_shader(&profile, Capabilities::SUBGROUP, to_hlsl);
}

#[test]
fn matrices_of_8_translate_for_metal_from_scalar_arrays() {
    let abilities = Abilities { subgroups: WIDE, matrix: Some(8), scalar_arrays: true, ..Default::default() };
    each_shader(&Profile::new(abilities, with_memory(32)), Capabilities::all(), to_msl);
}

#[test]
fn matrices_of_16_are_valid() {
    let abilities = Abilities { subgroups: WIDE, matrix: Some(16), ..Default::default() };
    let profile = Profile { many_registers: true, processors: 1, ..Profile::new(abilities, with_memory(48)) };
    each_shader(&profile, Capabilities::all(), |_, _| {});
}
