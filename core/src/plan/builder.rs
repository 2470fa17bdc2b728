//! Collecting launches and laying out the workspace.

use std::ops::Range;

use super::region::{self, AXES, Axis, Extent, Region, View};
use super::{HELPER_THREADS, Kernel, Launch, Params, Program, Source, Target, Variant, mask};
use crate::{Addressing, Alignment, Choice, DType, Layout, Problem, Result, Role, Status};

/// A reach that no window can exceed, and that cannot overflow when added to a position.
pub(super) const UNBOUNDED: i32 = 1 << 30;

/// The strictest alignment that an API asks of a binding's offset.
const BINDING_ALIGNMENT: u64 = 256;

pub(super) struct Builder<'a> {
    pub problem: &'a Problem,
    pub target: &'a Target,
    /// The arguments that all launches share.
    pub params: Params,
    prepare: Vec<Launch>,
    compute: Vec<Launch>,
    workspace_bytes: u64,
}

impl<'a> Builder<'a> {
    pub fn new(problem: &'a Problem, target: &'a Target) -> Self {
        Builder { problem, target, params: params(problem), prepare: vec![], compute: vec![], workspace_bytes: 0 }
    }

    /// The most bytes that an operand may span, wherever it starts.
    pub fn binding_bytes(&self) -> u64 {
        self.target.limits.binding_bytes.saturating_sub(2 * BINDING_ALIGNMENT)
    }

    /// The workspace so far.
    pub fn reserved(&self) -> Range<u64> {
        0..self.workspace_bytes
    }

    /// Sets aside more workspace.
    pub fn reserve(&mut self, bytes: u64) -> Range<u64> {
        let start = self.workspace_bytes;
        self.workspace_bytes += bytes.next_multiple_of(BINDING_ALIGNMENT);
        start..self.workspace_bytes
    }

    /// A contiguous tensor in the workspace, seen as [`View::rows`] does.
    pub fn scratch_rows(&mut self, role: Role, shape: &[usize], members: u64) -> View {
        let layout = Layout::contiguous(self.problem.dtype(), shape);
        View::rows(role, &layout, [Axis::Batch, Axis::Token], members).in_workspace(self.reserve(layout.bytes()).start)
    }

    /// Those of `roles` that the problem has, each bound whole.
    pub fn whole(&self, roles: &[Role]) -> Vec<View> {
        roles.iter().filter_map(|&role| Some(View::whole(role, self.problem.layouts().get(role)?))).collect()
    }

    /// Those of `roles` that the problem has, which are small. If they do not fit beside a kernel's `others` bindings,
    /// they are copied into the workspace, which for that kernel begins at `start`.
    pub fn small(&mut self, roles: &[Role], others: usize, start: u64) -> Result<Vec<View>> {
        let view = |&role: &Role| Some(View::per_head(role, self.problem.layouts().get(role)?));
        let views: Vec<View> = roles.iter().filter_map(view).collect();
        if others + views.len() <= self.target.limits.bindings {
            return Ok(views);
        }
        let stash = |view: View| {
            let copy = self.reserve(view.width * 4);
            let views = vec![view.clone().named("source"), scratch("sink", &copy)];
            let params = Params { capacity: view.width as i32, ..self.params };
            let call = Call { kernel: Kernel::Stash, variant: Variant::default(), views };
            self.spread(&call, params, [1; AXES], |_| view.width.div_ceil(HELPER_THREADS.into()))?;
            Ok(View { stashed: true, width: 0, ..view.in_workspace(copy.start - start) })
        };
        views.into_iter().map(stash).collect()
    }

    /// The bias, if there is one, whose queries and keys follow `axes`.
    pub fn bias(&self, axes: [Axis; 2]) -> Option<View> {
        let (layout, shape) = (self.problem.layouts().get(Role::Bias)?, self.problem.shape());
        let view = View::scores(Role::Bias, layout, axes, shape.group() as u64);
        let [batches, _, queries, keys] = layout.broadcast().0.map(|length| length as u64);
        let mut own = [batches; AXES];
        (own[axes[0] as usize], own[axes[1] as usize]) = (queries, keys);
        // Its own axes count from each sequence's start, and a region's count through the tensors.
        Some(match shape.addressing {
            Addressing::Dense => view,
            _ if shape.packed => view.uncut(&[Axis::Batch, axes[0], axes[1]], own),
            _ => view.uncut(&axes[1..], own),
        })
    }

    /// A tensor with a row for each query and head.
    pub fn query_rows(&self, role: Role) -> Result<View> {
        let layout = self.problem.layouts().require(role)?;
        Ok(View::rows(role, layout, [Axis::Batch, Axis::Token], self.problem.shape().group() as u64))
    }

    /// A tensor with a row for each key and KV head.
    pub fn key_rows(&self, role: Role) -> Result<View> {
        let first = if matches!(role, Role::KCache | Role::VCache) { Axis::KeyBatch } else { Axis::Batch };
        Ok(View::rows(role, self.problem.layouts().require(role)?, [first, Axis::KeyRow], 1))
    }

    /// A tensor with one number for each query and head, if the problem has it.
    pub fn statistics(&self, role: Role) -> Result<Option<View>> {
        let members = self.problem.shape().group() as u64;
        self.problem.layouts().get(role).map(|layout| View::statistics(role, layout, members)).transpose()
    }

    /// The problem's length along each axis.
    pub fn extent(&self) -> Extent {
        let shape = self.problem.shape();
        let cache = self.problem.layouts().get(Role::KCache).map(Layout::shape);
        let (key_batches, key_rows) = cache.map_or((shape.batch.max(1), shape.keys), |cache| (cache[0], cache[1]));
        let batches = if shape.packed { 1 } else { shape.batch };
        [batches, shape.queries, shape.kv_heads, shape.group(), key_batches, key_rows].map(|length| length as u64)
    }

    /// The largest piece of `extent` of which every view fits one binding. Pages are never cut.
    pub fn fit(&self, views: &[View], extent: Extent) -> Result<Extent> {
        let paged = self.problem.shape().addressing == Addressing::Paged;
        region::fit(views, extent, paged.then_some(Axis::KeyRow), self.binding_bytes())
    }

    /// Adds one launch.
    pub fn launch(&mut self, call: &Call, mut params: Params, region: &Region, work: Range<u64>) {
        region.describe(&mut params);
        params.first_work = work.start as i32;
        let mut operands: Vec<_> = call.views.iter().map(|view| view.operand(region)).collect();
        operands.sort_by_key(|operand| operand.stashed);
        let launch = Launch {
            kernel: call.kernel,
            variant: Variant { aligned: call.views.iter().all(View::is_aligned), ..call.variant },
            workgroups: (work.end - work.start) as u32,
            params,
            operands,
        };
        let prepares = matches!(call.kernel, Kernel::Pages | Kernel::Schedule | Kernel::PackMask | Kernel::SurveyMask);
        if prepares { &mut self.prepare } else { &mut self.compute }.push(launch);
    }

    /// Adds the launches of a kernel whose workgroups are independent. `workgroups` counts those of a region.
    pub fn spread(
        &mut self,
        call: &Call,
        params: Params,
        extent: Extent,
        workgroups: impl Fn(&Region) -> u64,
    ) -> Result<()> {
        use Axis::*;
        let piece = self.fit(&call.views, extent)?;
        for region in Region::whole(extent).pieces(piece, &[Batch, Token, Head, Member, KeyBatch, KeyRow]) {
            for work in chunks(workgroups(&region), self.target.limits.workgroups.into()) {
                self.launch(call, params, &region, work);
            }
        }
        Ok(())
    }

    /// The same for a kernel whose workgroups take `rows_each` rows.
    pub fn spread_rows(&mut self, call: &Call, extent: Extent, rows_each: u32) -> Result<()> {
        self.spread(call, self.params, extent, |region| region.rows().div_ceil(rows_each.into()))
    }

    pub fn finish(self) -> Program {
        let tiled = self.compute.iter().find(|launch| launch.variant.tile.rows() > 0);
        let choice = Choice {
            family: self.target.family,
            tile: tiled.map(|launch| launch.variant.tile),
            launches: self.compute.len(),
            preparations: self.prepare.len(),
            workspace_bytes: self.workspace_bytes,
        };
        Program { prepare: self.prepare.len(), launches: [self.prepare, self.compute].concat(), choice }
    }
}

/// A kernel and its operands, before they are cut into launches.
#[derive(Clone)]
pub(super) struct Call {
    pub kernel: Kernel,
    pub variant: Variant,
    pub views: Vec<View>,
}

/// The rows that a workgroup takes if each four elements have a thread.
pub(super) fn quad_rows(width: u32) -> u32 {
    HELPER_THREADS / width.div_ceil(4)
}

/// `0..count` in ranges of at most `most`.
pub(super) fn chunks(count: u64, most: u64) -> impl Iterator<Item = Range<u64>> {
    (0..count).step_by(most as usize).map(move |first| first..(first + most).min(count))
}

/// A range of the workspace.
pub(super) fn scratch(name: &'static str, bytes: &Range<u64>) -> View {
    View {
        name,
        source: Source::Workspace,
        dtype: DType::I32,
        writable: true,
        offset: bytes.start / 4,
        strides: [0; 3],
        steps: [0; AXES],
        width: (bytes.end - bytes.start) / 4,
        wide: false,
        stashed: false,
    }
}

pub(super) fn status() -> View {
    View { source: Source::Status, ..scratch("status", &(0..size_of::<Status>() as u64)) }
}

fn params(problem: &Problem) -> Params {
    let (shape, options) = (problem.shape(), problem.options());
    let reach = |side: Option<u32>| side.map_or(UNBOUNDED, |keys| keys.min(UNBOUNDED as u32) as i32);
    let length = |role: Role, axis: usize| problem.layouts().get(role).map_or(0, |layout| layout.shape()[axis] as i32);
    let (probability, seed) = options.dropout.map_or((0.0, 0), |dropout| (dropout.probability, dropout.seed));
    let paged = shape.addressing == Addressing::Paged;
    let [covered_queries, covered_keys] = mask::covered(problem);
    Params {
        batch: shape.batch as i32,
        packed: shape.packed.into(),
        queries: shape.queries as i32,
        keys: shape.keys as i32,
        heads_per_kv: shape.group() as i32,
        left: reach(options.reach().left),
        right: reach(options.reach().right),
        chunk: options.chunk.unwrap_or(0) as i32,
        covered_queries,
        covered_keys,
        shift: options.offsets.query as i32 - options.offsets.key as i32,
        bottom_right: (options.alignment == Alignment::BottomRight).into(),
        scale: problem.scale(),
        softcap: options.softcap.unwrap_or(0.0),
        nan: f32::NAN,
        dropout_threshold: (f64::from(probability) * 2f64.powi(32)) as u32,
        dropout_scale: 1.0 / (1.0 - probability),
        seed_low: seed as u32,
        seed_high: (seed >> 32) as u32,
        query_offset: options.offsets.query as i32,
        key_offset: options.offsets.key as i32,
        head_offset: options.offsets.head as i32,
        most_rows: UNBOUNDED,
        invariant: options.batch_invariant.into(),
        deterministic: options.deterministic.into(),
        new_tokens: if shape.is_cached() { length(Role::K, usize::from(!shape.packed)) } else { 0 },
        page_size: if paged { length(Role::KCache, 1) } else { 0 },
        pool: length(Role::KCache, 0),
        cache_rows: length(if paged { Role::BlockTable } else { Role::KCache }, 0),
        table_width: length(Role::BlockTable, 1),
        rotary_positions: if problem.has(Role::RotaryCos) { length(Role::RotaryCos, 0) } else { UNBOUNDED },
        rotary_pairs: length(Role::RotaryCos, 1),
        rotary_interleaved: options.rotary_interleaved.into(),
        rotary_advances: (options.reach() != Default::default()).into(),
        ..Params::default()
    }
}
