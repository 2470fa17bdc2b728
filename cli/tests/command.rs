//! The command, run as users run it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tilefold::{HostTensor, Role, Tensors, files};

fn tilefold(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tilefold"));
    command.args(arguments);
    command
}

fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn fails(command: &mut Command, code: i32, naming: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(code) && message.contains(naming), "{:?}: {message}", output.status);
}

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../conformance/cases/{name}.safetensors"))
}

fn run(input: &Path, output: &Path, flags: &[&str]) -> Command {
    let mut command = tilefold(&["run"]);
    command.arg(input).arg("--out").arg(output).args(flags);
    command
}

fn load(path: &Path) -> Tensors<HostTensor> {
    files::read(&fs::read(path).unwrap(), Role::ALL).unwrap()
}

fn assert_answers(output: &Path, name: &str, tolerance: f64) {
    let found = load(output);
    for (role, wanted) in load(&stored(&format!("{name}.expected"))).iter() {
        let found = found.require(role).unwrap();
        assert_eq!(found.shape(), wanted.shape());
        let error: f64 =
            found.values().zip(wanted.values()).filter(|(a, b)| a != b).map(|(a, b)| (a - b).powi(2)).sum();
        let norm: f64 = wanted.values().filter(|value| value.is_finite()).map(|value| value * value).sum();
        assert!((error / norm).sqrt() < tolerance, "{role} of {name}");
    }
}

/// A stored case with each tensor's name, dtype and bytes passed through `change`.
fn rewritten(name: &str, to: &Path, change: impl Fn(&mut String, &mut Dtype, &mut Vec<u8>)) {
    let bytes = fs::read(stored(name)).unwrap();
    let mut tensors = Vec::new();
    for (mut name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
        let (mut dtype, mut data) = (view.dtype(), view.data().to_vec());
        change(&mut name, &mut dtype, &mut data);
        tensors.push((name, dtype, view.shape().to_vec(), data));
    }
    let views =
        tensors.iter().map(|(name, dtype, shape, data)| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    fs::write(to, safetensors::serialize(views, None).unwrap()).unwrap();
}

#[test]
fn the_demo_shows_the_device_the_kernel_the_error_and_the_time() {
    let shown = succeeds(&mut tilefold(&[])).to_lowercase();
    assert!(["device", "kernel", "error", "time"].iter().all(|fact| shown.contains(fact)), "{shown}");
}

#[test]
#[cfg(target_os = "linux")]
fn with_no_driver_the_demo_runs_the_reference_and_says_what_to_install() {
    let hidden = [("VK_DRIVER_FILES", "none.json"), ("VK_ICD_FILENAMES", "none.json"), ("CUDA_VISIBLE_DEVICES", "")];
    let shown = succeeds(tilefold(&[]).envs(hidden));
    assert!(shown.contains("the CPU reference") && shown.to_lowercase().contains("install"), "{shown}");
    fails(tilefold(&["--backend", "wgpu"]).envs(hidden), 1, "nstall");
}

#[test]
fn run_writes_the_stored_answers() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("out.safetensors");
    for (name, tolerance) in [("smollm2-layer11", 6e-3), ("paged-mixed", 6e-3), ("backward-gqa", 1.5e-2)] {
        for backend in ["auto", "reference"] {
            succeeds(&mut run(&stored(name), &output, &["--causal", "--backend", backend]));
            assert_answers(&output, name, tolerance);
            fs::remove_file(&output).unwrap();
        }
    }
}

#[test]
fn int64_indices_give_the_same_file() {
    let folder = tempfile::tempdir().unwrap();
    let [wide, from_wide, from_narrow] = ["wide", "a", "b"].map(|name| folder.path().join(name));
    rewritten("paged-mixed", &wide, |_, dtype, data| {
        if *dtype == Dtype::I32 {
            let widen = |word: &[u8]| i64::from(i32::from_le_bytes(word.try_into().unwrap())).to_le_bytes();
            (*dtype, *data) = (Dtype::I64, data.chunks(4).flat_map(widen).collect());
        }
    });
    succeeds(&mut run(&wide, &from_wide, &["--causal"]));
    succeeds(&mut run(&stored("paged-mixed"), &from_narrow, &["--causal"]));
    assert!(fs::read(from_wide).unwrap() == fs::read(from_narrow).unwrap());
}

#[test]
fn bad_input_names_its_cause_and_leaves_the_old_output() {
    let folder = tempfile::tempdir().unwrap();
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    fs::write(&output, "old").unwrap();
    let refused = |flags: &[&str], code, naming| fails(&mut run(&input, &output, flags), code, naming);
    refused(&[], 1, "cannot read");
    fs::write(&input, &fs::read(stored("packed")).unwrap()[..5000]).unwrap();
    refused(&[], 1, "a whole safetensors file");
    rewritten("packed", &input, |name, _, _| *name = name.replace("cu_seqlens_q", "starts"));
    refused(&[], 1, "cu_seqlens_q");
    rewritten("paged-mixed", &input, |name, _, data| {
        data.iter_mut().filter(|_| name == "block_table").for_each(|byte| *byte = 9)
    });
    refused(&[], 1, "block_table");
    fs::copy(stored("packed"), &input).unwrap();
    refused(&["--softcap", "-2"], 1, "softcap");
    refused(&["--window", "7"], 2, "1023,0");
    fails(&mut run(&input, &input, &[]), 1, "would be lost");
    assert_eq!(fs::read(&output).unwrap(), b"old");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn check_reports_each_family() {
    let report = succeeds(&mut tilefold(&["check", "--only", "stored/packed", "--kernels", "core"]));
    assert!(report.contains("core: 1 passed, 0 failed"), "{report}");
    fails(&mut tilefold(&["check", "--only", "no such case"]), 1, "no such case");
}

#[test]
fn bench_prints_a_line_of_json_for_each_workload() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("workloads.json");
    let workload = r#"{"name": "tiny", "group": "decode", "heads": 4, "kv_heads": 2, "head_dim": 32, "causal": true,
        "page_size": 16, "seqs": [[2, 1, 40]]}"#;
    fs::write(&file, format!("\u{feff}[{workload}]\r\n")).unwrap();
    let line = succeeds(tilefold(&["bench", "--backend", "wgpu", "--json", "--workloads"]).arg(&file));
    let row: serde_json::Value = serde_json::from_str(&line).unwrap();
    assert!(row["workload"] == "tiny" && row["us"].as_f64().unwrap() > 0.0, "{row}");
    fails(&mut tilefold(&["bench", "--only", "no-such-workload"]), 1, "no-such-workload");
}

#[test]
fn random_workloads_follow_their_seed_and_cover_the_range() {
    let draw = |seed: &str| succeeds(&mut tilefold(&["workloads", "--random", "400", "--seed", seed]));
    let text = draw("1");
    assert!(text == draw("1") && text != draw("2"));
    let rows: Vec<serde_json::Value> = serde_json::from_str(&text).unwrap();
    let distinct = |field: &str| BTreeSet::from_iter(rows.iter().map(|row| row[field].to_string())).len();
    assert_eq!(["name", "dtype", "group", "backward", "causal"].map(distinct), [400, 2, 6, 2, 2]);
    assert!(distinct("head_dim") >= 8 && distinct("window_left") >= 5);
    let runs = |row: &serde_json::Value| serde_json::from_value::<Vec<[u64; 3]>>(row["seqs"].clone()).unwrap();
    let ends = |values: Vec<u64>| [values.iter().min(), values.iter().max()].map(|end| *end.unwrap());
    assert_eq!(ends(rows.iter().flat_map(runs).map(|run| run[2]).collect()), [1, 131_072]);
    assert_eq!(ends(rows.iter().map(|row| runs(row).iter().map(|run| run[0]).sum()).collect()), [1, 512]);
    assert_eq!(ends(rows.iter().filter_map(|row| row["page_size"].as_u64()).collect()), [1, 256]);
}

#[test]
fn a_quick_bench_checks_every_workload_in_its_own_dtype() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("workloads.json");
    let rows = (1..=5).map(|n| {
        let dtype = ["f16", "bf16"][n % 2];
        serde_json::json!({"name": format!("{n} {dtype}"), "dtype": dtype, "heads": 2, "kv_heads": 1, "head_dim": 8,
            "backward": n == 3, "seqs": [[2, n, 9]]})
    });
    fs::write(&file, serde_json::Value::from_iter(rows).to_string()).unwrap();
    let lines = succeeds(tilefold(&["bench", "--backend", "reference", "--quick", "--json", "--workloads"]).arg(&file));
    for row in lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()) {
        assert_eq!(row["workload"].as_str().unwrap().split(' ').nth(1), row["dtype"].as_str());
        assert!(row["error"].as_f64().unwrap() > 0.0 && row["host_us"].is_null(), "{row}");
    }
    assert_eq!(lines.lines().count(), 5);
}

#[test]
fn precompile_fills_a_cache_or_says_what_to_install() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = tilefold(&["precompile", "--arch", "80", "--only", "decode-1x1k", "--dtype", "f16", "--cache"]);
    command.arg(folder.path());
    if tilefold::cuda::Compiler::require_nvrtc().is_err() {
        return fails(&mut command, 1, "NVRTC");
    }
    succeeds(&mut command);
    assert!(fs::read_dir(folder.path()).unwrap().count() > 0);
}
