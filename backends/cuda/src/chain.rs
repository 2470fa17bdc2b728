//! The launches of a call that is made again and again, as one graph.
//!
//! A launch costs the host about 3.3 µs. A graph costs 1.7, and 0.9 more for each kernel whose arguments have changed.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::{DriverError, result, sys};

use crate::Stream;
use crate::driver::Context;
use crate::launch::{Arguments, Function};

/// Calls that are launched one kernel at a time, since a plan may never be used again.
const PLAIN_CALLS: u32 = 2;

/// What one stage of a plan remembers between calls.
#[derive(Debug, Default)]
pub(crate) struct Chain {
    calls: u32,
    graph: Option<Linked>,
}

#[derive(Debug)]
struct Linked {
    context: Arc<Context>,
    /// Launches of a graph wait for one another, so it serves only the stream that it was made for.
    stream: sys::CUstream,
    graph: sys::CUgraph,
    executable: sys::CUgraphExec,
    nodes: Vec<(sys::CUgraphNode, Arguments)>,
}

// SAFETY: the driver's graphs may be used from any thread, one at a time.
unsafe impl Send for Linked {}

impl Chain {
    /// Enqueues the kernels in the current context, unless this call is one to launch plainly. Says whether it did.
    ///
    /// # Safety
    /// As for [`Function::launch`]. Every call must give the same functions.
    pub unsafe fn launch<'a>(
        &mut self,
        context: &Arc<Context>,
        kernels: impl Iterator<Item = (&'a Function, Arguments)>,
        stream: Stream,
    ) -> Result<bool, DriverError> {
        self.calls = self.calls.saturating_add(1);
        if self.calls <= PLAIN_CALLS || self.graph.as_ref().is_some_and(|linked| linked.stream != stream.0) {
            return Ok(false);
        }
        // SAFETY: the stream is live, the graph is owned, and the caller vouches for the arguments.
        unsafe {
            if result::stream::is_capturing(stream.0)? != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
                return Ok(false);
            }
            let linked = match &mut self.graph {
                Some(linked) => linked.update(kernels).map(|()| linked)?,
                None => self.graph.insert(Linked::new(context, kernels, stream)?),
            };
            result::graph::launch(linked.executable, stream.0).map(|()| true)
        }
    }
}

impl Linked {
    fn new<'a>(
        context: &Arc<Context>,
        kernels: impl Iterator<Item = (&'a Function, Arguments)>,
        stream: Stream,
    ) -> Result<Self, DriverError> {
        let (graph, executable) = (ptr::null_mut(), ptr::null_mut());
        let mut linked = Linked { context: context.clone(), stream: stream.0, graph, executable, nodes: Vec::new() };
        // SAFETY: the graph is made here, each node waits for at most the one before, and the driver copies its arguments.
        unsafe {
            sys::cuGraphCreate(&mut linked.graph, 0).result()?;
            for (function, arguments) in kernels {
                let (mut node, before) = (ptr::null_mut(), linked.nodes.last().map(|(node, _)| node));
                let (earlier, count) = (before.map_or(ptr::null(), ptr::from_ref), before.iter().len());
                function.describe(arguments, |kernel| {
                    sys::cuGraphAddKernelNode_v2(&mut node, linked.graph, earlier, count, kernel)
                })?;
                linked.nodes.push((node, arguments));
            }
            sys::cuGraphInstantiateWithFlags(&mut linked.executable, linked.graph, 0).result()?;
        }
        Ok(linked)
    }

    fn update<'a>(&mut self, kernels: impl Iterator<Item = (&'a Function, Arguments)>) -> Result<(), DriverError> {
        for ((node, held), (function, arguments)) in self.nodes.iter_mut().zip(kernels) {
            if *held != arguments {
                // SAFETY: the node is this graph's. Launches that are already enqueued keep their arguments.
                let set =
                    |kernel: &_| unsafe { sys::cuGraphExecKernelNodeSetParams_v2(self.executable, *node, kernel) };
                function.describe(arguments, set)?;
                *held = arguments;
            }
        }
        Ok(())
    }
}

impl Drop for Linked {
    fn drop(&mut self) {
        // SAFETY: both are owned or null, and the driver lets a launch that is under way finish.
        let destroy =
            || unsafe { result::graph::exec_destroy(self.executable).and(result::graph::destroy(self.graph)) };
        self.context.run(destroy).ok();
    }
}
