//! A serving loop on a paged cache. Requests join and leave at every step, prompts go in by chunks, and each prompt is
//! forked into two samples that share its pages. One plan serves every step, and no step allocates device memory.

use std::collections::VecDeque;

use tilefold::Role::*;
use tilefold::{DType, Device, Error, Layout, Operation, Options, PagePool, Problem, SequenceId, Stage, Tensors, f16};

const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const DIM: usize = 64;
const PAGES: usize = 40;
const PAGE_SIZE: usize = 16;
/// The most sequences in a step, the most pages of each, and the most tokens of all.
const SLOTS: usize = 6;
const TABLE_WIDTH: usize = 12;
const STEP_TOKENS: usize = 64;

#[derive(Clone, Copy)]
struct Request {
    prompt: usize,
    answer: usize,
    /// Samples that have yet to be forked off.
    forks: usize,
}

/// Stands in for a model's projections.
fn activations(step: usize, heads: usize) -> Vec<f16> {
    (0..STEP_TOKENS * heads * DIM).map(|n| f16::from_f32(((n + step) as f32).sin())).collect()
}

fn padded(mut values: Vec<i32>, length: usize, filler: i32) -> Vec<i32> {
    values.resize(length, filler);
    values
}

fn main() -> tilefold::Result<()> {
    let device = Device::best()?;
    let floats = |shape: &[usize]| device.zeros(&Layout::contiguous(DType::F16, shape));
    let indices = |shape: &[usize]| device.zeros(&Layout::contiguous(DType::I32, shape));
    let (token, page) = ([STEP_TOKENS, KV_HEADS, DIM], [PAGES, PAGE_SIZE, KV_HEADS, DIM]);
    let cache = Tensors::new().with(KCache, floats(&page)?).with(VCache, floats(&page)?);
    let mut inputs = Tensors::qkv(floats(&[STEP_TOKENS, HEADS, DIM])?, floats(&token)?, floats(&token)?)
        .with(CuSeqlensQ, indices(&[SLOTS + 1])?)
        .with(CacheSeqlens, indices(&[SLOTS])?)
        .with(BlockTable, indices(&[SLOTS, TABLE_WIDTH])?);
    inputs.extend(cache.iter().map(|(role, tensor)| (role, tensor.clone())));
    let copying = cache.with(PageCopies, indices(&[1, 2])?);

    let plan = |operation, tensors: &Tensors<tilefold::Tensor>, options: &Options| {
        device.plan(&Problem::new(operation, tensors.map(|tensor| tensor.layout().clone()), options)?)
    };
    let attention = plan(Operation::Forward, &inputs, &Options::causal())?;
    let copy_page = plan(Operation::CopyPages, &copying, &Options::default())?;
    let tensors = attention.complete(&inputs.as_ref())?;

    let mut pool = PagePool::new(PAGES, PAGE_SIZE)?;
    let requests = (0..8).map(|n| Request { prompt: 20 + n * 37 % 130, answer: 5 + n * 7 % 20, forks: 1 });
    let (mut waiting, mut running) = (VecDeque::from_iter(requests), Vec::<(SequenceId, Request)>::new());
    let (mut steps, mut tokens) = (0, 0);
    while !(waiting.is_empty() && running.is_empty()) {
        let taken: usize = running.iter().map(|(_, request)| 1 + request.forks).sum();
        if let Some(&request) =
            waiting.front().filter(|next| taken + next.forks < SLOTS && pool.free_pages() > PAGES / 2)
        {
            running.push((pool.allocate(0)?, request));
            waiting.pop_front();
        }

        // Each sequence gets one token, or a chunk of its prompt, while the step and the pool have room.
        let (mut starts, mut cached, mut used) = (vec![0], Vec::new(), 0);
        for &(id, request) in &running {
            let before = pool.tokens(id)?;
            let wanted = request.prompt.saturating_sub(before).max(1).min(STEP_TOKENS - used);
            match pool.extend(id, wanted) {
                Ok(Some(copy)) => {
                    copying.require(PageCopies)?.write(&[copy.from, copy.to])?;
                    copy_page.run(Stage::All, &copying.as_ref())?;
                }
                // A full pool changes nothing, so the sequence waits for others to finish.
                Ok(None) | Err(Error::PoolFull { .. }) => {}
                Err(error) => return Err(error),
            }
            used += pool.tokens(id)? - before;
            starts.push(used as i32);
            cached.push(before as i32);
        }
        assert!(used > 0, "the pool is too small; an engine would now evict a sequence");

        // Unused slots are sequences with no tokens.
        let ids: Vec<_> = running.iter().map(|&(id, _)| id).collect();
        tensors.require(CuSeqlensQ)?.write(&padded(starts, SLOTS + 1, used as i32))?;
        tensors.require(CacheSeqlens)?.write(&padded(cached, SLOTS, 0))?;
        tensors.require(BlockTable)?.write(&padded(pool.block_table(&ids, TABLE_WIDTH)?, SLOTS * TABLE_WIDTH, -1))?;
        for (role, heads) in [(Q, HEADS), (K, KV_HEADS), (V, KV_HEADS)] {
            tensors.require(role)?.write(&activations(steps, heads))?;
        }
        // A model prepares once a step, and computes once a layer. That appends K and V, and attends.
        attention.run(Stage::Prepare, &tensors.as_ref())?;
        attention.run(Stage::Compute, &tensors.as_ref())?;
        (steps, tokens) = (steps + 1, tokens + used);

        for (id, request) in std::mem::take(&mut running) {
            let length = pool.tokens(id)?;
            if length == request.prompt + request.answer {
                pool.free(id)?;
            } else if length == request.prompt && request.forks > 0 {
                let sample = Request { forks: 0, ..request };
                running.extend([(id, sample), (pool.fork(id)?, sample)]);
            } else {
                running.push((id, request));
            }
        }
    }
    // Reading waits for the device, and reports any bad length or page number that a step met.
    let last = tensors.require(Out)?.to_vec::<f32>()?;
    assert!(last[..HEADS * DIM].iter().all(|value| value.is_finite()) && pool.free_pages() == PAGES);
    println!("served {tokens} tokens in {steps} steps with {} on {device}", attention.choice());
    Ok(())
}
