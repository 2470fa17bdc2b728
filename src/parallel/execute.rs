//! Running a program on a device.
//!
//! Everything is allocated and compiled before the first transfer starts. On CUDA, freeing memory waits for the whole
//! device, which a transfer to a dead peer would never let finish.

use std::collections::HashMap;
use std::sync::Arc;

use super::moves::Move;
use super::schedule::{self, Buffer, Program, Rows, Step, View};
use super::{Message, Transport};
use crate::cuda::Mover;
use crate::{DType, Device, Error, Layout, Plan, Problem, Result, Stage, Tensor, Tensors};

/// A step, on its memory.
enum Action {
    Move(Box<Move>),
    Kernel(Box<(Plan, Tensors<Tensor>)>),
    Start(Vec<Message>, Vec<Message>),
    Wait,
}

/// A device, and the memory that its programs share.
pub(super) struct Executor {
    device: Device,
    mover: Option<Mover>,
    /// Each holds one scratch buffer at a time.
    slots: Vec<Tensor>,
    /// The workspace of every kernel, and the table.
    workspace: Tensor,
    table: Tensor,
}

fn words(bytes: u64) -> Layout {
    Layout::contiguous(DType::I32, &[bytes.div_ceil(4) as usize])
}

/// Makes `memory` at least `bytes` long. The old memory goes first, so that the two never add up.
fn grow(memory: &mut Tensor, bytes: u64) -> Result<()> {
    if memory.layout().bytes() < bytes {
        *memory = memory.device.zeros(&words(0))?;
        *memory = memory.device.zeros(&words(bytes))?;
    }
    Ok(())
}

/// Each scratch buffer's slot and layout, and the slots' sizes. A buffer takes the free slot that is nearest in size.
fn assign_slots(program: &Program) -> (HashMap<usize, (usize, &Layout)>, Vec<u64>) {
    let (mut places, mut sizes, mut free) = (HashMap::new(), Vec::<u64>::new(), Vec::<usize>::new());
    for step in &program.steps {
        match step {
            Step::Allocate(id, layout) => {
                let nearest = (0..free.len()).min_by_key(|&n| sizes[free[n]].abs_diff(layout.bytes()));
                let slot = nearest.map_or(sizes.len(), |n| free.swap_remove(n));
                sizes.resize(sizes.len().max(slot + 1), 0);
                sizes[slot] = sizes[slot].max(layout.bytes());
                places.insert(*id, (slot, layout));
            }
            Step::Free(id) => free.push(places[id].0),
            _ => {}
        }
    }
    // Programs share their slots best if each has its largest first.
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    order.sort_by_key(|&slot| std::cmp::Reverse(sizes[slot]));
    places.values_mut().for_each(|(slot, _)| *slot = order.iter().take_while(|other| *other != slot).count());
    (places, order.iter().map(|&slot| sizes[slot]).collect())
}

impl Executor {
    pub fn new(device: &Device) -> Result<Self> {
        let (mover, empty) = (device.as_cuda().map(Mover::new).transpose()?, device.zeros(&words(0))?);
        Ok(Executor { device: device.clone(), mover, slots: vec![], workspace: empty.clone(), table: empty })
    }

    /// Refuses tensors that are elsewhere, or that its kernels do not take.
    pub fn check(&self, inputs: &Tensors<&Tensor>) -> Result<()> {
        if let Some((role, _)) = inputs.iter().find(|(_, tensor)| !Arc::ptr_eq(&tensor.device.0, &self.device.0)) {
            return Err(Error::invalid(role.name(), "a tensor of another device", "one that this device made"));
        }
        if self.mover.is_some() && inputs.require(crate::Role::Q)?.layout().dtype() == DType::F32 {
            return Err(Error::Unsupported("the CUDA kernels take f16 or bf16, not f32".into()));
        }
        Ok(())
    }

    pub fn run(
        &mut self,
        program: &Program,
        inputs: &Tensors<&Tensor>,
        transport: &mut dyn Transport,
    ) -> Result<Tensors<Tensor>> {
        let results = program.results.iter().map(|(role, layout)| Ok((role, self.device.zeros(layout)?)));
        let results: Tensors<Tensor> = results.collect::<Result<_>>()?;
        let actions = self.prepare(program, inputs, &results)?;
        for action in &actions {
            let outcome = match action {
                Action::Move(copy) => self.mover.as_ref().map_or_else(|| copy.on_host(), |mover| copy.on_cuda(mover)),
                Action::Kernel(call) => call.0.run(Stage::All, &call.1.as_ref()),
                Action::Start(sends, receives) => transport.start(sends.clone(), receives.clone()),
                Action::Wait => transport.wait(),
            };
            if let Err(error) = outcome {
                // The results cannot be freed until the transport has been dropped.
                self.slots.extend(results.iter().map(|(_, result)| result.clone()));
                return Err(error);
            }
        }
        Ok(results)
    }

    fn prepare(
        &mut self,
        program: &Program,
        inputs: &Tensors<&Tensor>,
        results: &Tensors<Tensor>,
    ) -> Result<Vec<Action>> {
        let (places, sizes) = assign_slots(program);
        for (slot, &bytes) in sizes.iter().enumerate() {
            match self.slots.get_mut(slot) {
                Some(memory) => grow(memory, bytes)?,
                None => self.slots.push(self.device.zeros(&words(bytes))?),
            }
        }
        grow(&mut self.table, 4 * program.table.len() as u64)?;
        self.table.write_bytes(0, bytemuck::cast_slice(&program.table))?;

        let bind = |view: &View| {
            let whole = match view.buffer {
                Buffer::Input(role) => (*inputs.require(role)?).clone(),
                Buffer::Result(role) => results.require(role)?.clone(),
                Buffer::Scratch(id) => self.slots[places[&id].0].view(places[&id].1.clone())?,
                Buffer::Table => self.table.clone(),
            };
            let narrow =
                |layout: Layout, (axis, range): (usize, &std::ops::Range<usize>)| layout.narrow(axis, range.clone());
            whole.view(view.ranges.iter().enumerate().try_fold(whole.layout().clone(), narrow)?)
        };
        let messages = |all: &[schedule::Message]| -> Result<Vec<Message>> {
            all.iter().map(|message| Ok(Message { peer: message.peer, tensor: bind(&message.view)? })).collect()
        };
        let mut actions = Vec::new();
        for step in &program.steps {
            actions.push(match step {
                Step::Allocate(..) | Step::Free(_) => continue,
                Step::Zero(view) => {
                    Action::Move(Box::new(Move { from: None, to: bind(view)?, rows: Rows::All, add: false }))
                }
                Step::Copy { from, to, rows, add } => Action::Move(Box::new(Move {
                    from: Some(bind(from)?),
                    to: bind(to)?,
                    rows: rows.try_map(bind)?,
                    add: *add,
                })),
                Step::Kernel { operation, tensors, options, .. } => {
                    let tensors: Tensors<Tensor> =
                        tensors.iter().map(|(role, view)| Ok((*role, bind(view)?))).collect::<Result<_>>()?;
                    let problem = Problem::new(*operation, tensors.map(|tensor| tensor.layout().clone()), options)?;
                    let plan = Plan::with_workspace(&self.device, &problem, |_| Ok(self.table.clone()))?;
                    Action::Kernel(Box::new((plan, tensors)))
                }
                Step::Start { sends, receives } => Action::Start(messages(sends)?, messages(receives)?),
                Step::Wait => Action::Wait,
            });
        }
        // The plans were made with a stand-in, since only now is the largest workspace known.
        let mut plans: Vec<&mut Plan> = actions
            .iter_mut()
            .filter_map(|action| if let Action::Kernel(call) = action { Some(&mut call.0) } else { None })
            .collect();
        grow(&mut self.workspace, plans.iter().map(|plan| plan.choice().workspace_bytes).max().unwrap_or(0))?;
        plans.iter_mut().for_each(|plan| plan.workspace = self.workspace.clone());
        Ok(actions)
    }
}
