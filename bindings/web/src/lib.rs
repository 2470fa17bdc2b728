//! tilefold for JavaScript. It translates arguments and nothing else; `js/` gives it its public shape.
#![cfg(target_family = "wasm")]

mod device;
mod options;
mod pages;
mod tensor;
mod values;
