//! From each rank's own call to the job that all of them run, or to an error on all of them.
//!
//! Every rank sends the others a card: a line for each thing that they must share, and then lines of its own numbers.

use super::job::Job;
use super::sharding::{Llama3Slice, Scheme, Sharding, check_boundaries};
use crate::{DType, Error, Layout, Operation, Options, Problem, Result, Role, Tensors};

/// What the first exchange carries of a card, its length included. Only longer cards take a second exchange.
const FIRST_BYTES: usize = 1024;
/// What a card starts with if its rank has no valid call.
const DECLINED: &str = "declined\n";
/// How much of a long value an error shows.
const SHOWN: usize = 100;

/// Where a call's documents start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Documents {
    /// There are none: the tensors are `[B, S, H, D]`.
    Dense,
    /// The boundaries in the whole stream, which are the same on every rank. The tensors are `[T, H, D]`.
    Whole(Vec<usize>),
    /// This rank's [`Sharding::local_boundaries`].
    Local(Vec<usize>),
    /// This rank's [`Sharding::llama3_slice`].
    Slice(Llama3Slice),
}

/// One rank's call, which has passed the checks that the rank can make alone.
#[derive(Clone, Debug)]
pub struct Request {
    /// With this rank's tokens alone.
    job: Job,
    documents: Documents,
    purpose: String,
}

impl Request {
    /// `layouts` has this rank's `q`, `k` and `v`, and may have `alibi_slopes` and `sinks`. `purpose` says what the
    /// caller is about to do, in one line that has to be the same on every rank.
    pub fn new(
        scheme: Scheme,
        documents: Documents,
        layouts: &Tensors<Layout>,
        options: &Options,
        purpose: &str,
    ) -> Result<Self> {
        use Role::*;
        if let Some((role, _)) = layouts.iter().find(|(role, _)| !matches!(role, Q | K | V | AlibiSlopes | Sinks)) {
            let expected = "only `q`, `k`, `v`, `alibi_slopes` and `sinks` across ranks";
            return Err(Error::invalid(role.name(), "a tensor", expected));
        }
        let slope_rows = layouts.get(AlibiSlopes).map(Layout::shape).filter(|shape| shape.len() == 2).map(|s| s[0]);
        let mut given = layouts.clone();
        if documents != Documents::Dense {
            let boundaries = Layout::contiguous(DType::I32, &[slope_rows.unwrap_or(1) + 1]);
            given.extend([(CuSeqlensQ, boundaries.clone()), (CuSeqlensK, boundaries)]);
        }
        let problem = Problem::new(Operation::Forward, given, options)?;
        let shape = *problem.shape();
        if shape.keys != shape.queries {
            let expected = format!("the {} of `q`, since a rank holds the same tokens of both", shape.queries);
            return Err(Error::invalid(K.name(), format!("{} tokens", shape.keys), expected));
        }
        if let Documents::Whole(boundaries) | Documents::Local(boundaries) = &documents {
            check_boundaries("cu_seqlens", boundaries)?;
        }
        let job = Job {
            sharding: Sharding::new(scheme, 1, &[0, shape.queries])?,
            shape,
            dtype: problem.dtype(),
            options: supported(options)?,
            slopes: layouts.get(AlibiSlopes).map(|slopes| slopes.shape().to_vec()),
            sinks: layouts.has(Sinks),
        };
        Ok(Request { job, documents, purpose: purpose.replace('\n', " ") })
    }

    /// Compares this call with the other ranks'. Every rank gets the same job, or else an error.
    ///
    /// `gather` sends bytes to every rank, and returns those of all ranks in order. All send equally many.
    pub fn agree<E: From<Error>>(&self, gather: impl FnMut(&[u8]) -> Result<Vec<u8>, E>) -> Result<Job, E> {
        let lines = self
            .shared()
            .into_iter()
            .map(|(_, value)| value)
            .chain(self.own().iter().map(|own| words(own)))
            .collect::<Vec<_>>();
        Ok(self.settle(&exchange(&lines.join("\n"), gather)?)?)
    }

    /// The job of `world` ranks that make this call on documents with these `boundaries`, for studying a schedule
    /// without any peers.
    pub fn assume(&self, world: usize, boundaries: &[usize]) -> Result<Job> {
        self.job(Sharding::new(self.job.sharding.scheme(), world, boundaries)?)
    }

    /// What has to be the same on every rank.
    fn shared(&self) -> Vec<(&'static str, String)> {
        let (job, shape, options) = (&self.job, &self.job.shape, &self.job.options);
        let tokens = if shape.packed { "tokens".into() } else { format!("{}, tokens", shape.batch) };
        let rows = |heads: usize, width: usize| format!("{} [{tokens}, {heads}, {width}]", job.dtype);
        let documents = match &self.documents {
            Documents::Dense => "nothing".into(),
            Documents::Whole(boundaries) => format!("{boundaries:?}"),
            Documents::Local(boundaries) => format!("its own parts of {} documents", boundaries.len() - 1),
            Documents::Slice(_) => "a slice of the stream".into(),
        };
        fn or_nothing(value: Option<impl std::fmt::Debug>) -> String {
            value.map_or("nothing".into(), |value| format!("{value:?}"))
        }
        vec![
            ("tilefold", format!("version {}", env!("CARGO_PKG_VERSION"))),
            ("group", self.purpose.clone()),
            ("scheme", format!("{:?}", job.sharding.scheme())),
            ("cu_seqlens", documents),
            ("q", rows(shape.heads, shape.head_dim)),
            ("k", rows(shape.kv_heads, shape.head_dim)),
            ("v", rows(shape.kv_heads, shape.value_dim)),
            ("alibi_slopes", or_nothing(job.slopes.as_ref())),
            ("sinks", or_nothing(job.sinks.then_some([shape.heads]))),
            ("scale", or_nothing(options.scale)),
            ("causal", options.causal.to_string()),
            ("window", format!("({}, {})", or_nothing(options.window.left), or_nothing(options.window.right))),
            ("softcap", or_nothing(options.softcap)),
            ("dropout", or_nothing(options.dropout)),
            ("f32_output", options.f32_output.to_string()),
            ("deterministic", options.deterministic.to_string()),
            ("kernels", or_nothing(options.kernels)),
        ]
    }

    /// This rank's tokens, the boundaries of its queries and of its keys, and the keys that it sees.
    fn own(&self) -> Own {
        let tokens = vec![self.job.shape.queries];
        match self.documents.clone() {
            Documents::Dense | Documents::Whole(_) => [tokens, vec![], vec![], vec![]],
            Documents::Local(boundaries) => [tokens, boundaries, vec![], vec![]],
            Documents::Slice(slice) => slice_numbers(tokens[0], slice),
        }
    }

    fn settle(&self, cards: &[String]) -> Result<Job> {
        for (rank, card) in cards.iter().enumerate() {
            if let Some(why) = card.strip_prefix(DECLINED) {
                return Err(Error::Peer(format!("rank {rank} refused its call: {why}")));
            }
        }
        let (cards, shared): (Vec<Vec<&str>>, _) =
            (cards.iter().map(|card| card.split('\n').collect()).collect(), self.shared());
        for (n, (name, _)) in shared.iter().enumerate() {
            let value = |rank: usize| cards[rank].get(n).copied().unwrap_or_default();
            if let Some(rank) = (1..cards.len()).find(|&rank| value(rank) != value(0)) {
                let found = format!("{} on rank 0 and {} on rank {rank}", shown(value(0)), shown(value(rank)));
                return Err(disagreement(name, found, "the same on every rank"));
            }
        }
        let numbers = |line: Option<&&str>| line.iter().flat_map(|line| line.split(' ').flat_map(str::parse)).collect();
        let own: Vec<Own> =
            cards.iter().map(|card| std::array::from_fn(|n| numbers(card.get(shared.len() + n)))).collect();
        self.job(self.sharding(&own)?)
    }

    fn job(&self, sharding: Sharding) -> Result<Job> {
        if !self.job.shape.packed && sharding.documents() != 1 {
            return Err(Error::invalid("cu_seqlens", "several documents", "one, since the tensors are dense"));
        }
        if let Some(&[rows, _]) = self.job.slopes.as_deref().filter(|_| self.job.shape.packed)
            && rows != sharding.documents()
        {
            let expected = format!("one for each of the {} documents on all ranks", sharding.documents());
            return Err(Error::invalid(Role::AlibiSlopes.name(), format!("{rows} rows"), expected));
        }
        Ok(Job { sharding, ..self.job.clone() })
    }

    /// The whole that the ranks' parts add up to, if it gives each of them just its part.
    fn sharding(&self, own: &[Own]) -> Result<Sharding> {
        let lengths: Vec<usize> = own.iter().map(|[tokens, ..]| tokens.iter().sum()).collect();
        let total = lengths.iter().sum();
        let boundaries = match &self.documents {
            Documents::Dense => vec![0, total],
            Documents::Whole(boundaries) => boundaries.clone(),
            Documents::Local(local) => {
                (0..local.len()).map(|n| own.iter().filter_map(|[_, queries, ..]| queries.get(n)).sum()).collect()
            }
            Documents::Slice(_) => stream_boundaries(own, &lengths),
        };
        let sharding = Sharding::new(self.job.sharding.scheme(), own.len(), &boundaries)?;
        for (rank, own) in own.iter().enumerate() {
            let local = sharding.local_boundaries(rank)?;
            let tokens = local[local.len() - 1];
            if matches!(self.documents, Documents::Local(_)) && own[1] != local {
                let found = format!("{} on rank {rank}", shown(&format!("{:?}", own[1])));
                let expected = format!("{}, its part of each document", shown(&format!("{local:?}")));
                return Err(disagreement("cu_seqlens", found, &expected));
            }
            if lengths[rank] != tokens {
                let expected = format!("{tokens}, its part of the {} on all ranks", sharding.total());
                return Err(disagreement("q", format!("{} tokens on rank {rank}", lengths[rank]), &expected));
            }
            let is_prepared =
                |causal| sharding.llama3_slice(rank, causal).is_ok_and(|slice| slice_numbers(tokens, slice) == *own);
            if matches!(self.documents, Documents::Slice(_)) && !is_prepared(true) && !is_prepared(false) {
                let found = format!("documents on rank {rank} that do not fit the other ranks'");
                return Err(disagreement("cu_seqlens_k", found, "each rank's own slice of one `cu_seqlens`"));
            }
        }
        Ok(sharding)
    }
}

/// Takes the place of [`Request::agree`] on a rank that has no valid call, so that the others learn why and do not wait.
pub fn decline<E>(why: &str, gather: impl FnMut(&[u8]) -> Result<Vec<u8>, E>) -> Result<(), E> {
    exchange(&format!("{DECLINED}{why}"), gather).map(drop)
}

type Own = [Vec<usize>; 4];

fn slice_numbers(tokens: usize, slice: Llama3Slice) -> Own {
    [vec![tokens], slice.cu_seqlens_q, slice.cu_seqlens_k, vec![slice.keys.start, slice.keys.end]]
}

/// The documents that start in each rank's slice, in order.
fn stream_boundaries(own: &[Own], lengths: &[usize]) -> Vec<usize> {
    let (mut boundaries, mut first) = (vec![], 0);
    for ([_, _, keys, slice], length) in own.iter().zip(lengths) {
        let starts = keys.windows(2).map(|pair| pair[0].saturating_add(slice.first().copied().unwrap_or(0)));
        boundaries.extend(starts.filter(|start| (first..=first + length).contains(start)));
        first += length;
    }
    [boundaries, vec![first]].concat()
}

/// The options that count across ranks. Any other that would change a result is refused.
fn supported(options: &Options) -> Result<Options> {
    let Options { scale, causal, window, softcap, dropout, f32_output, deterministic, kernels, .. } = *options;
    let kept =
        Options { scale, causal, window, softcap, dropout, f32_output, deterministic, kernels, ..Options::default() };
    // With as many keys as queries the alignments are the same, and the lengths are known.
    let Options { alignment, max_query_len, max_key_len, .. } = *options;
    if *options != (Options { alignment, max_query_len, max_key_len, ..kept }) {
        let expected =
            "only scale, causal, window, softcap, dropout, f32_output, deterministic and kernels across ranks";
        return Err(Error::invalid("options", format!("{options:?}"), expected));
    }
    Ok(kept)
}

fn disagreement(name: &'static str, found: String, expected: &str) -> Error {
    Error::invalid(name, format!("that the ranks disagree ({found})"), expected)
}

fn shown(value: &str) -> String {
    value.char_indices().nth(SHOWN).map_or(value.into(), |(end, _)| format!("{}…", &value[..end]))
}

fn words(numbers: &[usize]) -> String {
    numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(" ")
}

/// Every rank's card.
fn exchange<E>(card: &str, mut gather: impl FnMut(&[u8]) -> Result<Vec<u8>, E>) -> Result<Vec<String>, E> {
    let mut message = [&(card.len() as u32).to_le_bytes(), card.as_bytes()].concat();
    let end = |message: &[u8]| 4 + bytemuck::pod_read_unaligned::<u32>(&message[..4]) as usize;
    message.resize(message.len().max(FIRST_BYTES), 0);
    let (mut all, mut each) = (gather(&message[..FIRST_BYTES])?, FIRST_BYTES);
    if let Some(longest) = all.chunks_exact(each).map(end).max().filter(|&longest| longest > each) {
        message.resize(longest, 0);
        (all, each) = (gather(&message)?, longest);
    }
    let text = |message: &[u8]| String::from_utf8_lossy(&message[4..end(message).min(each)]).into_owned();
    Ok(all.chunks_exact(each).map(text).collect())
}
