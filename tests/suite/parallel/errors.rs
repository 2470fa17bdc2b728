//! Ranks that disagree, refuse or leave.

use std::sync::Barrier;
use std::time::Duration;

use tilefold::parallel::{Documents, Group, Scheme, Sharding};
use tilefold::{DType, Device, Dropout, Error, Layout, Offsets, Options, Result, Tensors};

use super::trial::{PATIENCE, Trial, on_threads};

#[derive(Clone)]
struct Call {
    scheme: Scheme,
    documents: Documents,
    dtype: DType,
    shape: Vec<usize>,
    options: Options,
}

impl Call {
    fn new() -> Self {
        let options = Options::causal();
        Call { scheme: Scheme::Ring, documents: Documents::Dense, dtype: DType::F32, shape: vec![1, 4, 2, 8], options }
    }

    fn packed(documents: Documents) -> Self {
        Call { documents, shape: vec![4, 2, 8], ..Call::new() }
    }

    fn run(&self, device: &Device, group: &mut Group) -> Result<()> {
        let x = device.zeros(&Layout::contiguous(self.dtype, &self.shape))?;
        group.attention(self.scheme, &self.documents, &Tensors::qkv(&x, &x, &x), &self.options).map(drop)
    }
}

/// Every rank's error when the last of three makes the `odd` call. The group has to work afterwards.
fn errors(usual: impl Fn(usize) -> Call + Sync, odd: &Call) -> Vec<Error> {
    let device = Device::reference();
    on_threads(&device, 3, PATIENCE, |rank, group| {
        let error = if rank == 2 { odd.clone() } else { usual(rank) }.run(&device, group).unwrap_err();
        usual(rank).run(&device, group).unwrap();
        error
    })
}

fn assert_disagree(errors: &[Error], name: &str) {
    let message = errors[0].to_string();
    assert!(message.starts_with(&format!("`{name}`: found that the ranks disagree")), "{message}");
    assert!(errors.iter().all(|error| *error == errors[0]));
}

#[test]
fn ranks_that_disagree_are_all_told_on_what() {
    let with = |options: Options| Call { options, ..Call::new() };
    for (name, odd) in [
        ("scheme", Call { scheme: Scheme::Zigzag, ..Call::new() }),
        ("q", Call { dtype: DType::F16, ..Call::new() }),
        ("q", Call { shape: vec![1, 4, 4, 8], ..Call::new() }),
        ("q", Call { shape: vec![1, 5, 2, 8], ..Call::new() }),
        ("cu_seqlens", Call::packed(Documents::Whole(vec![0, 12]))),
        ("causal", with(Options::default())),
        ("scale", with(Options { scale: Some(0.5), ..Options::causal() })),
        ("dropout", with(Options { dropout: Some(Dropout { probability: 0.1, seed: 0 }), ..Options::causal() })),
    ] {
        assert_disagree(&errors(|_| Call::new(), &odd), name);
    }
}

#[test]
fn documents_that_do_not_add_up_are_a_disagreement() {
    let local = |boundaries: &[usize]| Call::packed(Documents::Local(boundaries.to_vec()));
    assert_disagree(&errors(|_| local(&[0, 1, 4]), &local(&[0, 3, 4])), "cu_seqlens");
    // These are too long for the first exchange, and differ only after it.
    let whole = |last: usize| Call::packed(Documents::Whole([vec![0; 600], vec![last, 12]].concat()));
    assert_disagree(&errors(|_| whole(3), &whole(6)), "cu_seqlens");
    let scheme = Scheme::Llama3 { heads_k_stride: 1 };
    let slice = |rank: usize, cut: usize| {
        let slice = Sharding::new(scheme, 3, &[0, cut, 12]).unwrap().llama3_slice(rank, true).unwrap();
        Call { scheme, ..Call::packed(Documents::Slice(slice)) }
    };
    assert_disagree(&errors(|rank| slice(rank, 5), &slice(2, 6)), "cu_seqlens_k");
}

#[test]
fn one_ranks_refusal_reaches_the_others() {
    let options = Options { offsets: Offsets { query: 1, key: 0, head: 0 }, ..Options::causal() };
    for (name, odd) in [
        ("options", Call { options, ..Call::new() }),
        ("cu_seqlens", Call::packed(Documents::Whole(vec![0, 9, 4]))),
        ("heads_k_stride", Call { scheme: Scheme::Llama3 { heads_k_stride: 0 }, ..Call::new() }),
    ] {
        let errors = errors(|_| Call::new(), &odd);
        assert!(matches!(errors[2], Error::Invalid { name: found, .. } if found == name), "{}", errors[2]);
        assert_eq!(errors[0], Error::Peer(format!("rank 2 refused its call: {}", errors[2])));
    }
}

#[test]
fn a_peer_that_leaves_or_stalls_is_an_error_that_closes_the_group() {
    let (device, trial) = (Device::reference(), Trial { dims: [4; 2], ..Trial::dense(Scheme::Zigzag, 1, 8) });
    let left = on_threads(&device, 2, PATIENCE, |rank, group| (rank == 0).then(|| trial.run(&device, group, 0, 2)));
    assert_eq!(left[0].clone().unwrap().unwrap_err(), Error::Peer("rank 1 has left the group".into()));

    let done = Barrier::new(2);
    let stalled = on_threads(&device, 2, Duration::from_millis(50), |rank, group| {
        let errors = (rank == 0).then(|| [(); 2].map(|()| trial.run(&device, group, 0, 2).err()));
        done.wait();
        errors
    });
    let expected = ["rank 1 did not answer in 50ms", "this group was closed by an earlier error"];
    assert_eq!(stalled[0], Some(expected.map(|message| Some(Error::Peer(message.into())))));
}
