//! Checks of single tensors, with messages that name them.

use std::fmt;

use super::MAX_ROWS;
use crate::{DType, Error, Layout, Result, Role, Tensors};

/// One axis of an expected shape.
#[derive(Clone, Copy)]
pub(super) enum Axis {
    /// Any length.
    Any(&'static str),
    /// A length that another tensor has fixed.
    Is(&'static str, usize),
}

impl Axis {
    fn admits(self, length: usize) -> bool {
        !matches!(self, Axis::Is(_, wanted) if wanted != length)
    }
}

impl fmt::Debug for Axis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Axis::Any(name) => write!(f, "{name}"),
            Axis::Is("", length) => write!(f, "{length}"),
            Axis::Is(name, length) => write!(f, "{name} = {length}"),
        }
    }
}

/// A call's layouts, and which of them the operation has claimed so far.
pub(super) struct Checker {
    layouts: Tensors<Layout>,
    claimed: Vec<Role>,
    written: Vec<Role>,
}

impl Checker {
    pub fn new(layouts: Tensors<Layout>) -> Self {
        Checker { layouts, claimed: Vec::new(), written: Vec::new() }
    }

    pub fn has(&self, role: Role) -> bool {
        self.layouts.has(role)
    }

    pub fn layout(&self, role: Role) -> Result<&Layout> {
        self.layouts.require(role)
    }

    /// Claims a tensor that must be there, and returns its shape.
    pub fn input(&mut self, role: Role, dtypes: &[DType], axes: &[Axis]) -> Result<Vec<usize>> {
        let name = role.name();
        let missing = || Error::invalid(name, "nothing", format!("a tensor of shape {axes:?}"));
        let layout = self.layouts.get(role).ok_or_else(missing)?;
        let shape = layout.shape();
        if !dtypes.contains(&layout.dtype()) {
            let mut names: Vec<_> = dtypes.iter().map(DType::to_string).collect();
            names.dedup();
            return Err(Error::invalid(name, format!("dtype {}", layout.dtype()), names.join(" or ")));
        }
        if shape.len() != axes.len() || !axes.iter().zip(shape).all(|(axis, &length)| axis.admits(length)) {
            return Err(Error::invalid(name, format!("shape {shape:?}"), format!("{axes:?}")));
        }
        let longest = shape.iter().max().copied().unwrap_or(0);
        Error::check_limit(format_args!("the longest axis of `{name}`"), longest as u64, MAX_ROWS as u64)?;
        Error::check_limit(format_args!("the size of `{name}` in bytes"), layout.bytes(), 1 << 48)?;
        if layout.elements() > 0 && shape.last() > Some(&1) && layout.strides().last() != Some(&1) {
            return Err(Error::invalid(name, format!("strides {:?}", layout.strides()), "a last stride of 1"));
        }
        self.claimed.push(role);
        Ok(shape.to_vec())
    }

    /// Claims a tensor if it is there.
    pub fn optional(&mut self, role: Role, dtypes: &[DType], axes: &[Axis]) -> Result<Option<Vec<usize>>> {
        self.has(role).then(|| self.input(role, dtypes, axes)).transpose()
    }

    /// Claims a tensor if it is there. It may lack leading axes, and have length 1 on any but the `exact` last ones.
    pub fn broadcast(&mut self, role: Role, dtypes: &[DType], axes: &[Axis], exact: usize) -> Result<()> {
        let Some(shape) = self.layouts.get(role).map(Layout::shape) else { return Ok(()) };
        let (free, missing) = (axes.len() - exact, axes.len().checked_sub(shape.len()));
        let fits = |(n, &length): (usize, &usize)| axes[n].admits(length) || length == 1 && n < free;
        if !missing.is_some_and(|missing| missing <= free && (missing..).zip(shape).all(fits)) {
            let which = if exact == 0 { "any axis" } else { "a leading axis" };
            let expected = format!("{axes:?}, where {which} may have length 1 or be left out");
            return Err(Error::invalid(role.name(), format!("shape {shape:?}"), expected));
        }
        self.input(role, dtypes, &vec![Axis::Any(""); shape.len()]).map(drop)
    }

    /// Claims a result, and lays it out in the first of `dtypes` if the caller has not.
    pub fn output(&mut self, role: Role, dtypes: &[DType], axes: &[Axis]) -> Result<()> {
        if !self.has(role) {
            let shape: Vec<_> = axes.iter().map(|axis| if let Axis::Is(_, n) = axis { *n } else { 1 }).collect();
            self.layouts.set(role, Layout::contiguous(dtypes[0], &shape));
        }
        self.input(role, dtypes, axes)?;
        self.writes(role)
    }

    /// Notes that the operation writes a claimed tensor.
    pub fn writes(&mut self, role: Role) -> Result<()> {
        let layout = self.layout(role)?;
        if !layout.is_distinct() {
            let found = format!("strides {:?} for shape {:?}", layout.strides(), layout.shape());
            return Err(Error::invalid(role.name(), found, "elements that do not overlap, since it is written"));
        }
        self.written.push(role);
        Ok(())
    }

    /// The layouts and the written roles. A tensor that nothing claimed would be ignored, so it is refused.
    pub fn finish(self) -> Result<(Tensors<Layout>, Vec<Role>)> {
        if let Some((role, _)) = self.layouts.iter().find(|(role, _)| !self.claimed.contains(role)) {
            let mut used: Vec<_> = self.claimed.iter().map(|role| role.name()).collect();
            used.dedup();
            let expected = format!("none, since it has no meaning in a call on {}", used.join(", "));
            return Err(Error::invalid(role.name(), "a tensor", expected));
        }
        Ok((self.layouts, self.written))
    }
}
