//! Runs of planned calls, replayed as a whole.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cuda::Graph;
use crate::device::Kind;
use crate::{Device, Error, Plan, Result, Stage, Tensor, Tensors, wgpu};

/// Replays, of which the median counts.
const REPLAYS: usize = 9;
/// Long enough for a chip to leave its power limit.
const REST: Duration = Duration::from_millis(100);
/// Unlike CUDA, graphics drivers leave an idle GPU at a low clock until they have seen it busy for about this long.
const WAKE: Duration = Duration::from_millis(500);
/// The most calls that are worth recording for that.
const MOST_WAKING_CALLS: usize = 48_000;

/// A plan and the tensors to run it on.
pub type Call<'a> = (&'a Plan, Tensors<&'a Tensor>);

/// How long a run of calls takes, in seconds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// On the device, by its own timers.
    pub device: f64,
    /// On the host, to enqueue the calls one by one.
    pub host: f64,
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

impl Device {
    fn check_calls(&self, stage: Stage, calls: &[Call]) -> Result<()> {
        if calls.is_empty() || calls.iter().any(|(plan, _)| !Arc::ptr_eq(&plan.device().0, &self.0)) {
            return Err(Error::invalid(
                "calls",
                "none, or another device's",
                "at least one, all planned on this device",
            ));
        }
        calls.iter().try_for_each(|(plan, tensors)| plan.check(stage, tensors))
    }

    /// Captures calls as a CUDA graph.
    pub fn capture<'a>(&'a self, stage: Stage, calls: &'a [Call]) -> Result<Graph<'a>> {
        let backend = self.as_cuda().ok_or_else(|| Error::Unsupported("only CUDA has graphs".into()))?;
        self.check_calls(stage, calls)?;
        backend.capture(move |stream| calls.iter().try_for_each(|(plan, tensors)| plan.launch(stage, tensors, stream)))
    }

    /// Times calls. They go into one CUDA graph or wgpu compute pass, and after a rest of 0.1 s (and on wgpu 0.5 s of
    /// replays that raise the clock) the median of nine replays counts. They should share their results, so that each waits for the last.
    pub fn time(&self, stage: Stage, calls: &[Call]) -> Result<Timing> {
        self.check_calls(stage, calls)?;
        let eager = |rounds: usize| {
            self.check()?;
            let start = Instant::now();
            (0..rounds).flat_map(|_| calls).try_for_each(|(plan, tensors)| plan.run(stage, tensors))?;
            let enqueued = start.elapsed();
            self.check().map(|()| [enqueued, start.elapsed()].map(|time| time.as_secs_f64() / rounds as f64))
        };
        // At least as many calls as a model has layers, unless that would take long.
        let ([once, whole], rounds) = (eager(1)?, 32usize.div_ceil(calls.len()));
        let quick = whole * (rounds as f64) < 0.05;
        let host = if quick { median((0..3).map(|_| Ok(eager(rounds)?[0])).collect::<Result<_>>()?) } else { once };
        let replays = match &*self.0 {
            Kind::Cuda(_) => {
                let graph = self.capture(stage, calls)?;
                std::thread::sleep(REST);
                graph.time(REPLAYS)?
            }
            Kind::Wgpu(backend) => {
                let record = |encoder: &mut wgpu::CommandEncoder| {
                    let mut pass = encoder.begin_compute_pass(&Default::default());
                    calls.iter().try_for_each(|(plan, tensors)| plan.encode(stage, tensors, &mut pass))
                };
                // One submission, since recording is slower than short calls, and the gaps would lower the clock.
                let once = pollster::block_on(backend.time(1, record))?[0];
                let waking = ((WAKE.as_secs_f64() / once) as usize).min(MOST_WAKING_CALLS / calls.len().max(16));
                std::thread::sleep(REST);
                pollster::block_on(backend.time(waking + REPLAYS, record))?.split_off(waking)
            }
            Kind::Reference => vec![whole],
        };
        Ok(Timing { device: median(replays), host })
    }
}
