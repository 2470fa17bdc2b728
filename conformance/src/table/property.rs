//! Seeded random cases over shapes, strides and options.

use proptest::option::weighted as sometimes;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use tilefold::{Alignment, DType, Dropout, Options, Role, Window};

use super::{Entry, Table, serving};
use crate::{Batch, Case, Storage};

/// Everything that a random case is made from, so that a failure can be printed.
#[derive(Clone, Debug)]
struct Recipe {
    batch: Batch,
    options: Options,
    sinks: bool,
    alibi: bool,
    /// Rotary embedding if it appends, and the backward pass if it has no cache.
    extra: bool,
    /// For each of the wide tensors: whether heads come before tokens, the gap and the offset.
    moves: Vec<Option<(bool, usize, usize)>>,
}

fn batches() -> impl Strategy<Value = Batch> {
    let length = || prop_oneof![0..4usize, 0..70usize, 60..330usize];
    let dim = || prop_oneof![3 => select(&[32, 64, 80, 128][..]), 1 => 4..=256usize];
    let storage = prop_oneof![3 => Just(Storage::Plain), 1 => Just(Storage::Packed), 1 => Just(Storage::Cache), 2 => (1..40usize).prop_map(Storage::Paged)];
    let lengths = (prop::collection::vec([length(), length()], 1..5), 0..3);
    let heads = (1..4usize, select(&[1, 1, 2, 3, 4, 8][..]), dim(), sometimes(0.2, dim()));
    (select(&DType::FLOATS[..]), heads, lengths, storage, any::<(bool, u32)>()).prop_map(
        |(dtype, (kv_heads, group, head_dim, value_dim), (mut lengths, style), storage, (appends, seed))| {
            let appends = appends && matches!(storage, Storage::Cache | Storage::Paged(_));
            let first = lengths[0];
            for [queries, keys] in &mut lengths {
                [*queries, *keys] = [[*queries, *keys], first, [first[0] % 3 + 1, *keys]][style as usize];
                *keys += *queries * usize::from(appends);
            }
            let (heads, dims) = ([kv_heads * group, kv_heads], [head_dim, value_dim.unwrap_or(head_dim)]);
            Batch { dtype, heads, dims, lengths, storage, appends, shared: vec![], seed: seed.into() }
        },
    )
}

fn options() -> impl Strategy<Value = Options> {
    let window = (sometimes(0.3, 0..150u32), sometimes(0.3, 0..40u32)).prop_map(|(left, right)| Window { left, right });
    let dropout =
        sometimes(0.15, (0.05..0.6f32, any::<u64>()).prop_map(|(probability, seed)| Dropout { probability, seed }));
    let numbers = (sometimes(0.3, -0.2..0.25f32), sometimes(0.25, 0.5..60f32), sometimes(0.3, 1..9u32));
    (any::<[bool; 5]>(), window, dropout, numbers).prop_map(|(flags, window, dropout, (scale, softcap, splits))| {
        Options {
            causal: flags[0],
            alignment: if flags[1] && flags[2] { Alignment::TopLeft } else { Alignment::BottomRight },
            f32_output: flags[3] && flags[2],
            rotary_interleaved: flags[4],
            window,
            dropout,
            scale,
            softcap,
            splits,
            ..Options::default()
        }
    })
}

fn recipes() -> impl Strategy<Value = Recipe> {
    let spacing = || select(&[0, 0, 8, 8, 24, 1][..]);
    let moves = prop::collection::vec(sometimes(0.3, (any::<bool>(), spacing(), spacing())), 6);
    (batches(), options(), [0.3, 0.3, 0.5].map(prop::bool::weighted), moves).prop_map(
        |(batch, options, [sinks, alibi, extra], moves)| Recipe { batch, options, sinks, alibi, extra, moves },
    )
}

impl Recipe {
    fn case(&self) -> Case {
        let mut case = Case::from(self.batch.clone()).options(self.options);
        if case.tensors.has(Role::KCache) {
            case.options.dropout = None;
        }
        if self.sinks {
            case = case.sinks();
        }
        if self.alibi {
            // Far from the diagonal, steep slopes leave an f32 score too few bits for the f32 tolerance.
            case = case
                .alibi(self.batch.seed.is_multiple_of(2).then_some(self.batch.lengths.len()))
                .scale(Role::AlibiSlopes, 0.25);
        }
        if self.extra && self.batch.appends {
            case = serving::rotary(case, 700, self.batch.dims[0] / 2 - self.batch.seed as usize % 2, self.batch.dtype);
        }
        if self.extra && !case.tensors.has(Role::KCache) {
            case = case.backward();
            case.options.deterministic = self.batch.seed.is_multiple_of(3);
        }
        let backward = case.tensors.has(Role::Dout);
        let others = if backward { [Role::Dout, Role::Dk, Role::Dq] } else { [Role::KCache, Role::VCache, Role::Out] };
        for (role, moved) in [Role::Q, Role::K, Role::V].into_iter().chain(others).zip(&self.moves) {
            if let Some((heads_first, gap, offset)) = *moved
                && (case.tensors.has(role) || role == Role::Out || role.is_gradient())
            {
                let mut order: Vec<usize> = (0..case.layout(role).shape().len()).collect();
                let last = order.len() - 1;
                order.swap(last - 1, last - 1 - usize::from(heads_first));
                case = case.moved(role, &order, gap, offset);
            }
        }
        case
    }
}

/// `count` random cases, the same ones for the same seed. Each one's name describes it.
pub fn property_cases(seed: u64, count: usize) -> Vec<Entry> {
    let rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    let (mut runner, mut table) =
        (TestRunner::new_with_rng(Config::default(), rng), Table { group: "random", ..Table::default() });
    for n in 0..count {
        let recipe = recipes().new_tree(&mut runner).expect("no recipe is filtered out").current();
        table.add(format!("{seed}-{n} {recipe:?}"), move || recipe.case());
    }
    table.entries
}
