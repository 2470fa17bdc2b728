//! Inputs whose answers PyTorch computed in float64. `cases/README.md` credits the models.

use tilefold::{HostTensor, Operation, Options, Role, Tensors, Window, files};

use super::Table;
use crate::Case;

macro_rules! stored {
    ($name:literal, $options:expr) => {
        (
            $name,
            [
                &include_bytes!(concat!("../../cases/", $name, ".safetensors"))[..],
                include_bytes!(concat!("../../cases/", $name, ".expected.safetensors")),
            ],
            $options,
        )
    };
}

type Stored = (&'static str, [&'static [u8]; 2], Options);

fn read(bytes: &[u8]) -> Tensors<HostTensor> {
    files::read(bytes, Role::ALL).expect("the bundled files are valid")
}

fn case((_, [inputs, answers], options): Stored) -> Case {
    Case { known: read(answers), ..Case::new(Operation::Forward, read(inputs)).options(options) }
}

fn smollm2() -> Stored {
    stored!("smollm2-layer11", Options::causal())
}

/// Real activations: layer 11 of SmolLM2-135M-Instruct on a prompt of 189 tokens.
pub fn sample() -> Case {
    case(smollm2())
}

pub(super) fn cases(table: &mut Table) {
    let (plain, causal) = (Options::default(), Options::causal());
    let all = [
        smollm2(),
        stored!("gpt2-layer4", causal),
        stored!("dense-f32", plain),
        stored!("causal-more-keys", causal),
        stored!("causal-more-queries", causal),
        stored!("window-two-sided", Options { window: Window { left: Some(17), right: Some(5) }, ..plain }),
        stored!("softcap-alibi", Options { softcap: Some(2.0), scale: Some(0.3), ..causal }),
        stored!("sinks-window", Options { window: Window { left: Some(15), right: None }, ..causal }),
        stored!("packed", causal),
        stored!("paged-decode", causal),
        stored!("paged-mixed", causal),
    ];
    all.into_iter().for_each(|stored| table.add(stored.0, move || case(stored)));
    let window = Window { left: Some(20), right: Some(3) };
    for stored in
        [stored!("backward-gqa", causal), stored!("backward-packed", Options { window, softcap: Some(5.0), ..plain })]
    {
        // With an f32 `out`, so that the reference can be held to the stored gradients closely.
        table.add(stored.0, move || {
            case(stored).options(Options { f32_output: true, ..stored.2 }).backward().options(stored.2)
        });
    }
}
