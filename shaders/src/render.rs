//! From a key to WGSL.

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, UndefinedBehavior, filters, functions};
use serde::Serialize;
use tilefold_core::plan::{self, Field, Kernel, Placement, Variant};
use tilefold_core::{DType, Error, Family, Result};

use crate::{Binding, Geometry, Key};

macro_rules! files {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("../wgsl/", $name))),)*] };
}

const FILES: &[(&str, &str)] = files![
    "bias_gradient.wgsl",
    "combine.wgsl",
    "core/backward.wgsl",
    "core/forward.wgsl",
    "core/fused.wgsl",
    "core/macros.wgsl",
    "core/staging.wgsl",
    "core/team.wgsl",
    "delta.wgsl",
    "merge.wgsl",
    "pack_mask.wgsl",
    "pages.wgsl",
    "place.wgsl",
    "schedule.wgsl",
    "shared/backward.wgsl",
    "shared/formats.wgsl",
    "shared/gradients.wgsl",
    "shared/item.wgsl",
    "shared/keys.wgsl",
    "shared/lengths.wgsl",
    "shared/mask.wgsl",
    "shared/operand.wgsl",
    "shared/partial.wgsl",
    "shared/pattern.wgsl",
    "shared/prelude.wgsl",
    "shared/results.wgsl",
    "shared/rows.wgsl",
    "shared/score.wgsl",
    "shared/softmax.wgsl",
    "shared/state.wgsl",
    "shared/statistics.wgsl",
    "shared/status.wgsl",
    "shared/tiles.wgsl",
    "sink_gradient.wgsl",
    "stash.wgsl",
    "sum.wgsl",
    "survey_mask.wgsl",
];

/// Browsers have no cooperative matrices, and need not download these.
const MATRIX_FILES: &[(&str, &str)] = if cfg!(target_family = "wasm") {
    &[]
} else {
    files![
        "matrix/backward.wgsl",
        "matrix/forward.wgsl",
        "matrix/macros.wgsl",
        "matrix/memory.wgsl",
        "matrix/staging.wgsl",
    ]
};

static TEMPLATES: LazyLock<Result<Environment>> = LazyLock::new(|| {
    // Only the built-ins that the templates use: the rest would be a sixth of the browser's download.
    let mut templates = Environment::empty();
    templates.add_function("range", functions::range);
    templates.add_filter("batch", filters::batch);
    templates.add_filter("join", filters::join);
    templates.add_filter("length", filters::length);
    templates.add_filter("min", filters::min);
    templates.add_filter("upper", filters::upper);
    templates.set_syntax(
        SyntaxConfig::builder().line_statement_prefix("#").keep_trailing_newline(true).build().map_err(broken)?,
    );
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    templates.set_auto_escape_callback(|_| AutoEscape::None);
    FILES.iter().chain(MATRIX_FILES).try_for_each(|(name, text)| templates.add_template(name, text)).map_err(broken)?;
    Ok(templates)
});

fn broken(error: minijinja::Error) -> Error {
    Error::Device(format!("a shader template is broken: {error:#}"))
}

/// What templates can refer to.
#[derive(Serialize)]
struct Context<'a> {
    #[serde(flatten)]
    variant: Variant,
    #[serde(flatten)]
    geometry: Geometry,
    operands: &'a [Binding],
    /// The operands' names.
    has: Vec<&'static str>,
    /// The first operand's dtype.
    dtype: Option<DType>,
    placement: Option<Placement>,
    scalar_arrays: bool,
    software: bool,
    browser: bool,
    structs: [(&'static str, &'static [Field]); 3],
    item_fields: &'static [Field],
    constants: Vec<(String, u32)>,
}

impl Key {
    /// The shader's text. Its entry point is `main`.
    pub fn render(&self) -> Result<String> {
        let unfit =
            || Error::invalid("tile", self.variant.tile, format!("one that the `{}` kernels can have", self.family));
        let context = Context {
            variant: self.variant,
            geometry: self.geometry.ok_or_else(unfit)?,
            operands: &self.bindings,
            has: self.bindings.iter().map(|binding| binding.name).collect(),
            dtype: self.bindings.first().map(|binding| binding.dtype),
            placement: if let Kernel::Place(placement) = self.kernel { Some(placement) } else { None },
            scalar_arrays: self.abilities.scalar_arrays,
            software: self.abilities.software,
            browser: self.abilities.browser,
            structs: plan::STRUCTS,
            item_fields: plan::STRUCTS[2].1,
            constants: plan::constants(),
        };
        let templates = TEMPLATES.as_ref().map_err(Error::clone)?;
        templates.get_template(self.file()).and_then(|template| template.render(Serde(context))).map_err(broken)
    }

    /// The template's name.
    pub fn file(&self) -> &'static str {
        match self.kernel {
            Kernel::Pages => "pages.wgsl",
            Kernel::Schedule => "schedule.wgsl",
            Kernel::Attend if self.family == Family::Matrix => "matrix/forward.wgsl",
            Kernel::Attend => "core/forward.wgsl",
            Kernel::Gradient if self.family == Family::Matrix => "matrix/backward.wgsl",
            Kernel::Gradient => "core/backward.wgsl",
            Kernel::Delta => "delta.wgsl",
            Kernel::Sum => "sum.wgsl",
            Kernel::SinkGradient => "sink_gradient.wgsl",
            Kernel::FinishDq => unreachable!("WGSL has no float atomics, so its backward pass is never fused"),
            Kernel::BiasGradient => "bias_gradient.wgsl",
            Kernel::PackMask => "pack_mask.wgsl",
            Kernel::SurveyMask => "survey_mask.wgsl",
            Kernel::Stash => "stash.wgsl",
            Kernel::Merge => "merge.wgsl",
            Kernel::Combine => "combine.wgsl",
            Kernel::Place(_) => "place.wgsl",
        }
    }
}
