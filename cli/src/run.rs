//! `tilefold run`.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use tilefold::Role::*;
use tilefold::{Alignment, Options, Role, Stage, Window, files, reference};

use crate::devices::{Chosen, Selection};
use crate::passes;

const INPUTS: &[Role] = &[
    Q,
    K,
    V,
    CuSeqlensQ,
    CuSeqlensK,
    KCache,
    VCache,
    BlockTable,
    CacheSeqlens,
    CacheBatchIdx,
    CacheLeftpad,
    RotaryCos,
    RotarySin,
    AlibiSlopes,
    Sinks,
    Bias,
    Mask,
    BlockMask,
    TreeMask,
    PrefixLens,
    KScale,
    VScale,
    Dout,
    Dlse,
];

#[derive(Args)]
pub struct Arguments {
    /// The tensors: q, k and v as [B, S, H, D], or others that docs/semantics.md names
    #[arg(value_name = "IN.safetensors")]
    input: PathBuf,
    /// Where to write out and lse, and the gradients if the input has dout
    #[arg(long, value_name = "OUT.safetensors")]
    out: PathBuf,
    /// Let no query see a key after its own position
    #[arg(long)]
    causal: bool,
    /// Stand the first query at the first key, not the last at the last
    #[arg(long)]
    top_left: bool,
    /// How many keys a query sees to its left and right; -1 is unbounded
    #[arg(long, value_name = "L,R", allow_hyphen_values = true, value_parser = window)]
    window: Option<Window>,
    /// Let a query see only the keys of its own chunk of this many positions
    #[arg(long, value_name = "N")]
    chunk: Option<u32>,
    /// The queries and the keys that one entry of block_mask stands for
    #[arg(long, value_name = "Q,K", value_parser = block_size)]
    block_size: Option<[u32; 2]>,
    /// With no v_cache, take each key's first N elements for its value
    #[arg(long, value_name = "N")]
    latent: Option<u32>,
    /// What multiplies q·k [default: D^-1/2]
    #[arg(long, allow_hyphen_values = true)]
    scale: Option<f32>,
    /// Turn each score s into C·tanh(s / C); 0 is no cap
    #[arg(long, value_name = "C", allow_hyphen_values = true)]
    softcap: Option<f32>,
    /// Split each sequence's keys into this many parts; 0 leaves it to the planner
    #[arg(long, value_name = "N")]
    splits: Option<u32>,
    /// Pair neighbouring elements in rotary embedding
    #[arg(long)]
    rotary_interleaved: bool,
    /// Write f32 instead of the inputs' dtype
    #[arg(long)]
    f32_output: bool,
}

fn window(text: &str) -> Result<Window, String> {
    let side = |text: &str| if text.trim() == "-1" { Some(None) } else { text.trim().parse().ok().map(Some) };
    let sides = text.split_once(',').and_then(|(left, right)| Some(Window { left: side(left)?, right: side(right)? }));
    sides.ok_or_else(|| "expected two numbers of at least -1, as in 1023,0".into())
}

fn block_size(text: &str) -> Result<[u32; 2], String> {
    let size = text.split_once(',').and_then(|(q, k)| Some([q.trim().parse().ok()?, k.trim().parse().ok()?]));
    size.ok_or_else(|| "expected two numbers, as in 128,128".into())
}

pub fn main(selection: &Selection, arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let options = Options {
        causal: arguments.causal,
        alignment: if arguments.top_left { Alignment::TopLeft } else { Alignment::BottomRight },
        window: arguments.window.unwrap_or_default(),
        chunk: arguments.chunk,
        block_size: arguments.block_size,
        latent: arguments.latent,
        scale: arguments.scale,
        softcap: arguments.softcap.filter(|&cap| cap != 0.0),
        splits: arguments.splits.filter(|&splits| splits != 0),
        rotary_interleaved: arguments.rotary_interleaved,
        f32_output: arguments.f32_output,
        deterministic: true,
        kernels: selection.kernels,
        ..Options::default()
    };
    let (input, output) = (&arguments.input, fs::canonicalize(&arguments.out).unwrap_or(arguments.out.clone()));
    let read = || Ok::<_, anyhow::Error>(files::read(&fs::read(input)?, INPUTS)?);
    let inputs = read().with_context(|| format!("cannot read {}", input.display()))?;
    ensure!(
        fs::canonicalize(input).ok().as_ref() != Some(&output),
        "--out is the input file, whose tensors would be lost"
    );
    let problems = passes::problems(&inputs, &Options { bias_gradient: inputs.has(Bias), ..options })?;
    reference::check_indices(&problems[0], &inputs)?;

    let Chosen { device, made: plans, .. } = selection.first(|device| passes::plans(device, &problems))?;
    let (uploaded, results) = (device.upload_all(&inputs)?, passes::results(&plans, &inputs)?);
    passes::calls(&plans, &uploaded, &results).iter().try_for_each(|(plan, tensors)| plan.run(Stage::All, tensors))?;
    let results = passes::read(&results)?;
    save(&output, &files::write(&results)?).with_context(|| format!("cannot write {}", arguments.out.display()))?;
    let written: Vec<_> = results.iter().map(|(role, tensor)| format!("{role} {:?}", tensor.shape())).collect();
    Ok(writeln!(
        out,
        "wrote {} to {} with {} on {device}",
        written.join(", "),
        arguments.out.display(),
        plans[0].choice()
    )?)
}

/// Writes a file whole or not at all.
fn save(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    if path.exists() && !path.is_file() {
        return fs::write(path, bytes);
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    if let Ok(old) = fs::metadata(path) {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}
