//! Tests of the library on every device of this machine. They are one program, so that it is easy to take to a GPU.

mod conformance;
mod cuda;
mod errors;
mod gradients;
mod hopper;
mod large;
mod pages;
mod parallel;
mod quantised;
mod sampling;
mod scaling;
mod serving;
mod shaders;
mod subjects;
