//! The forward pass, and the backward pass after it if the inputs have `dout`.

use tilefold::{Call, Device, HostTensor, Operation, Options, Plan, Problem, Result, Role, Tensor, Tensors, Tile};

pub fn problems(inputs: &Tensors<HostTensor>, options: &Options) -> Result<Vec<Problem>> {
    let mut layouts = inputs.map(|tensor| tensor.layout().clone());
    let incoming = [Role::Dout, Role::Dlse].map(|role| layouts.take(role).map(|layout| (role, layout)));
    let forward = Problem::new(Operation::Forward, layouts, options)?;
    if incoming == [None, None] {
        return Ok(vec![forward]);
    }
    let mut layouts = forward.layouts().clone();
    layouts.extend(incoming.into_iter().flatten());
    Ok(vec![forward, Problem::new(Operation::Backward, layouts, options)?])
}

pub fn plans(device: &Device, problems: &[Problem]) -> Result<Vec<Plan>> {
    problems.iter().map(|problem| device.plan(problem)).collect()
}

/// A new tensor for each result that is not among the inputs.
pub fn results(plans: &[Plan], inputs: &Tensors<HostTensor>) -> Result<Tensors<Tensor>> {
    let allocate = |plan: &Plan, role: Role| Ok((role, plan.device().zeros(plan.problem().layouts().require(role)?)?));
    let fresh = plans.iter().flat_map(|plan| plan.problem().written().iter().map(move |&role| (plan, role)));
    fresh.filter(|(_, role)| !inputs.has(*role)).map(|(plan, role)| allocate(plan, role)).collect()
}

pub fn calls<'a>(plans: &'a [Plan], inputs: &'a Tensors<Tensor>, results: &'a Tensors<Tensor>) -> Vec<Call<'a>> {
    let own = |plan: &Plan| inputs.iter().chain(results.iter()).filter(|(role, _)| plan.problem().has(*role)).collect();
    plans.iter().map(|plan| (plan, own(plan))).collect()
}

pub fn read(results: &Tensors<Tensor>) -> Result<Tensors<HostTensor>> {
    results.iter().map(|(role, tensor)| Ok((role, tensor.read()?))).collect()
}

/// The same with another tile for the last pass.
pub fn tuned(mut problems: Vec<Problem>, tile: Option<Tile>) -> Result<Vec<Problem>> {
    if let Some(last) = problems.last_mut() {
        *last = Problem::new(last.operation(), last.layouts().clone(), &Options { tile, ..*last.options() })?;
    }
    Ok(problems)
}
