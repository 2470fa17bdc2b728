//! The native half of the browser's tests. It hands over the conformance cases and the shaders, and judges the results.
//!
//! `cases write FOLDER` and `cases judge FOLDER` take the beginnings of case names, or none for the whole table.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use tilefold::portable::{Abilities, Profile, Subgroups};
use tilefold::{Alignment, HostTensor, Operation, Options, Role, Tensors, wgpu};
use tilefold_conformance::{Case, Entry, Failure, judge, property_cases, starting_memory, table};

fn main() -> Result<(), Failure> {
    let arguments = Vec::from_iter(std::env::args());
    let [_, command, folder, names @ ..] = &arguments[..] else { return Err("give a command and a folder".into()) };
    let chosen = |entry: &Entry| names.is_empty() || names.iter().any(|name| entry.name.starts_with(name));
    let (folder, entries) = (Path::new(folder), table().into_iter().filter(chosen));
    let print = match command.as_str() {
        "write" => entries.enumerate().map(|(n, entry)| write(folder, n, &entry)).collect::<Result<_, _>>()?,
        "judge" => entries.enumerate().map(|(n, entry)| verdict(folder, n, &entry)).collect(),
        "shaders" => shaders(folder)?,
        _ => return Err("the commands are write, judge and shaders".into()),
    };
    println!("{}", Value::Array(print));
    Ok(())
}

/// The first tensor with the same memory, which names its file.
fn owner(tensors: &Tensors<HostTensor>, tensor: &HostTensor) -> Role {
    tensors.iter().find(|(_, other)| Arc::ptr_eq(other.memory(), tensor.memory())).expect("it is among them").0
}

fn write(folder: &Path, n: usize, entry: &Entry) -> Result<Value, Failure> {
    let case = entry.case();
    let (before, mut tensors) = (starting_memory(&case, &case.problem()?), BTreeMap::new());
    for (role, tensor) in before.iter() {
        let (file, layout) = (format!("{n}.{}", owner(&before, tensor)), tensor.layout());
        fs::write(folder.join(&file), &**tensor.memory())?;
        let view = json!({"shape": layout.shape(), "strides": layout.strides(), "offset": layout.offset()});
        tensors.insert(role.name(), json!({"file": file, "dtype": layout.dtype(), "layout": view}));
    }
    let operation = match case.operation {
        Operation::Forward => "forward",
        Operation::Backward => "backward",
        Operation::Merge => "merge",
        Operation::WriteCache => "write_cache",
        Operation::CopyPages => "copy_pages",
        other => return Err(format!("the package has no {other:?}").into()),
    };
    let fault = case.fault.as_ref().map(|fault| fault.tensor.name());
    Ok(
        json!({"name": entry.name, "operation": operation, "tensors": tensors, "options": options(&case.options), "fault": fault}),
    )
}

fn options(options: &Options) -> Value {
    let Options { window, offsets, .. } = options;
    json!({
        "scale": options.scale,
        "causal": options.causal,
        "alignment": if options.alignment == Alignment::TopLeft { "top_left" } else { "bottom_right" },
        "window": {"left": window.left, "right": window.right},
        "chunk": options.chunk,
        "block_size": options.block_size,
        "latent": options.latent,
        "softcap": options.softcap,
        "dropout": options.dropout.map(|dropout| json!({"probability": dropout.probability, "seed": dropout.seed.to_string()})),
        "offsets": {"query": offsets.query, "key": offsets.key, "head": offsets.head},
        "rotary_interleaved": options.rotary_interleaved,
        "f32_output": options.f32_output,
        "batch_invariant": options.batch_invariant,
        "accumulate": options.accumulate,
        "bias_gradient": options.bias_gradient,
        "shared_prefix": options.shared_prefix,
        "max_query_len": options.max_query_len,
        "max_key_len": options.max_key_len,
        "splits": options.splits,
    })
}

fn verdict(folder: &Path, n: usize, entry: &Entry) -> Value {
    let check = |case: &Case| {
        let problem = case.problem()?;
        let before = starting_memory(case, &problem);
        let read = |(role, tensor): (Role, &HostTensor)| {
            let bytes = fs::read(folder.join(format!("{n}.{}.after", owner(&before, tensor))))?;
            Ok((role, HostTensor::from_bytes(tensor.layout().clone(), bytes)?))
        };
        judge(case, &problem, &before, &before.iter().map(read).collect::<Result<_, Failure>>()?)
    };
    json!({"name": entry.name, "failure": check(&entry.case()).err().map(|why| why.to_string())})
}

/// Writes each distinct shader that the cases get in a browser: without subgroups, and with those of an NVIDIA GPU.
fn shaders(folder: &Path) -> Result<Vec<Value>, Failure> {
    let plain = Profile::new(Abilities { browser: true, ..Default::default() }, wgpu::Limits::default());
    let abilities = Abilities { subgroups: Some(Subgroups { least: 32, most: 32 }), ..plain.abilities };
    let limits = wgpu::Limits { max_compute_workgroup_storage_size: 32 << 10, ..Default::default() };
    let profiles = [plain, Profile { many_registers: true, ..Profile::new(abilities, limits) }];
    let mut shaders = BTreeMap::new();
    for entry in table().into_iter().chain(property_cases(1, 24)) {
        let problem = entry.case().problem()?;
        for profile in &profiles {
            shaders.extend(profile.shaders(&problem)?.into_iter().map(|text| (text, entry.name.clone())));
        }
    }
    let write = |(n, (text, name))| {
        let file = format!("{n}.wgsl");
        fs::write(folder.join(&file), text)?;
        Ok(json!({"name": name, "file": file}))
    };
    shaders.into_iter().enumerate().map(write).collect()
}
