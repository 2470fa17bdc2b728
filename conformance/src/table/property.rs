//! Seeded random cases over shapes, strides and options.

use proptest::option::weighted as sometimes;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use tilefold::{Alignment, DType, Dropout, Options, Role, Window};

use super::patterns::scattered;
use super::{Entry, Table, serving};
use crate::{Batch, Case, Storage, indices};

/// Everything that a random case is made from, so that a failure can be printed.
#[derive(Clone, Debug)]
struct Recipe {
    batch: Batch,
    options: Options,
    sinks: bool,
    alibi: bool,
    /// One of the features that [`Recipe::shaped`] adds, or none.
    shaping: usize,
    /// Rotary embedding if it appends, and the backward pass if it has no cache.
    extra: bool,
    /// For each of the wide tensors: whether heads come before tokens, the gap and the offset.
    moves: Vec<Option<(bool, usize, usize)>>,
}

fn batches() -> impl Strategy<Value = Batch> {
    let length = || prop_oneof![0..4usize, 0..70usize, 60..330usize];
    let dim =
        || prop_oneof![3 => select(&[32, 64, 80, 128][..]), 1 => prop_oneof![4 => 4..=256usize, 1 => 257..=512usize]];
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
            let cached = matches!(storage, Storage::Cache | Storage::Paged(_));
            let quantised = DType::QUANTISED.get(seed as usize % 7).copied().filter(|_| cached);
            Batch { dtype, heads, dims, storage, quantised, appends, seed: seed.into(), ..Batch::new(&lengths) }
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
    (batches(), options(), [0.3, 0.3, 0.5].map(prop::bool::weighted), 0..12usize, moves).prop_map(
        |(batch, options, [sinks, alibi, extra], shaping, moves)| Recipe {
            batch,
            options,
            sinks,
            alibi,
            shaping,
            extra,
            moves,
        },
    )
}

impl Recipe {
    /// With a bias, a mask, chunks or a prefix. The seed decides which axes are broadcast.
    fn shaped(&self, mut case: Case) -> Case {
        let (Batch { lengths, heads, .. }, seed) = (&self.batch, self.batch.seed as usize);
        let [queries, keys] = [0, 1].map(|side| lengths.iter().map(|lengths| lengths[side]).max().unwrap_or(0));
        let scores = |[rows, columns]: [usize; 2]| {
            let leading = [lengths.len(), heads[0], queries.div_ceil(rows)];
            let leading = (0..3).map(|axis| if seed >> (8 + 2 * axis) & 3 == 0 { 1 } else { leading[axis] });
            leading.chain([keys.div_ceil(columns)]).collect::<Vec<_>>()
        };
        let block = [1 + seed % 70, 16 + seed % 5 * 16];
        match self.shaping {
            0 | 1 => case.bias(&scores([1, 1])),
            2 => case
                .mask(Role::Mask, &scores([1, 1]), |i, j| scattered(i / block[0], j / 50, 2) && !scattered(i, j, 90)),
            3 => case.blocks(block.map(|side| side as u32), &scores(block), |i, j| scattered(i, j, 2)),
            4 => case.with(Role::PrefixLens, indices((1..=lengths.len()).map(|b| (seed * b % 200) as i64))),
            5 => {
                case.options.chunk = Some(1 + seed as u32 % 150);
                case
            }
            _ => case,
        }
    }

    fn case(&self) -> Case {
        let mut case = self.shaped(Case::from(self.batch.clone()).options(self.options));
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
        // Rotation rounds differently on each device, which now and then moves an 8-bit element by a whole step.
        if self.extra && self.batch.appends && self.batch.quantised.is_none() {
            case = serving::rotary(case, 700, self.batch.dims[0] / 2 - self.batch.seed as usize % 2, self.batch.dtype);
        }
        if self.extra && !case.tensors.has(Role::KCache) {
            case = case.backward();
            case.options.bias_gradient = case.tensors.has(Role::Bias);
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
