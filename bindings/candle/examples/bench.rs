//! Times causal attention on candle's CUDA tensors, by the method of `tilefold bench`.

use std::time::{Duration, Instant};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::{Context, DType, Device, Result, Tensor};
use tilefold_candle::{Options, Role, Step, Tensors, attention};

const PAGE: usize = 16;
/// Workloads of `cli/data/workloads.json`, as sequences, queries and keys. One query means decode.
const WORKLOADS: [(&str, [usize; 3]); 4] = [
    ("llama8b-8k", [2, 8192, 8192]),
    ("prompt-512", [1, 512, 512]),
    ("decode-1x1k", [1, 1, 1000]),
    ("decode-1x32k", [1, 1, 32768]),
];

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// Copies of the inputs that add up to more than the L2 cache, and that share their index tensors as layers do.
fn layers([batch, queries, keys]: [usize; 3], device: &Device) -> Result<Vec<Tensors<Tensor>>> {
    let random = |shape: [usize; 3]| {
        Tensor::randn(0f32, 1.0, (shape[0], shape[1], shape[2], 128), device)?.to_dtype(DType::BF16)
    };
    let width = keys.div_ceil(PAGE);
    let scattered = (0..batch * width).map(|n| (n * 7919 % (batch * width)) as u32).collect();
    let table = Tensor::from_vec(scattered, (batch, width), device)?;
    let lengths = Tensor::from_vec(vec![keys as u32; batch], batch, device)?;
    let layer = || {
        let q = random([batch, queries, 32])?;
        if queries > 1 {
            return Ok(Tensors::qkv(q, random([batch, keys, 8])?, random([batch, keys, 8])?));
        }
        let pool = || random([batch * width, PAGE, 8]);
        let caches = [(Role::KCache, pool()?), (Role::VCache, pool()?)];
        let others = [(Role::Q, q), (Role::BlockTable, table.clone()), (Role::CacheSeqlens, lengths.clone())];
        Ok(caches.into_iter().chain(others).collect())
    };
    (0..256_000_000usize.div_ceil(512 * batch * (32 * queries + 8 * keys)).min(64)).map(|_| layer()).collect()
}

/// The median microseconds of nine replays of what `enqueue` does.
fn time_graph(device: &Device, enqueue: impl FnOnce() -> Result<()>) -> Result<f64> {
    let stream = device.as_cuda_device()?.cuda_stream();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
    enqueue()?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).w()?.context("nothing was captured")?;
    device.synchronize()?;
    std::thread::sleep(Duration::from_millis(100));
    let replay = |_| graph.launch().and_then(|()| stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))).w();
    let marks = (0..10).map(replay).collect::<Result<Vec<_>>>()?;
    let times = marks.windows(2).map(|pair| Ok(1e3 * f64::from(pair[0].elapsed_ms(&pair[1]).w()?)));
    times.collect::<Result<_>>().map(median)
}

/// The median microseconds that the host takes to enqueue one of 32 layers.
fn time_host(device: &Device, mut layer: impl FnMut(usize) -> Result<Tensor>) -> Result<f64> {
    let mut round = |_| {
        device.synchronize()?;
        let start = Instant::now();
        (0..32).try_for_each(|n| layer(n).map(drop))?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / 32.0)
    };
    (0..5).map(&mut round).collect::<Result<_>>().map(median)
}

fn main() -> Result<()> {
    let device = Device::new_cuda_with_stream(0)?;
    // SAFETY: only one stream is used. A graph cannot wait for events from outside it.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    println!("{:16}{:>10}{:>18}{:>14}", "workload", "GPU µs", "host µs in a step", "host µs alone");
    for (name, sizes) in WORKLOADS {
        let layers = layers(sizes, &device)?;
        let options = Options { max_query_len: Some(sizes[1]), max_key_len: Some(sizes[2]), ..Options::causal() };
        let (mut step, inputs) = (Step::new(), |n: usize| layers[n % layers.len()].as_ref());
        step.attention(&inputs(0), &options)?;
        let all = || (0..layers.len()).try_for_each(|n| step.attention(&inputs(n), &options).map(drop));
        let gpu = time_graph(&device, all)? / layers.len() as f64;
        let shared = time_host(&device, |n| step.attention(&inputs(n), &options))?;
        let alone = time_host(&device, |n| attention(&inputs(n), &options))?;
        println!("{name:16}{gpu:10.2}{shared:18.1}{alone:14.1}");
    }
    Ok(())
}
