//! Loading a kernel, and launching it.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::{DriverError, result, sys};
use tilefold_core::plan::{Launch, MOST_OPERANDS, Operand, Params};
use tilefold_core::{DType, Error, Result};

use crate::Stream;
use crate::driver::{Context, Module};
use crate::source::Key;

/// The operands that `hopper` kernels stream. After their views, those kernels take a tensor map of each.
const STREAMED: [&str; 2] = ["k", "v"];

/// A loaded kernel.
#[derive(Debug)]
pub(crate) struct Function {
    module: Module,
    threads: u32,
    shared_bytes: u32,
    /// The rows of a tensor copy, if it makes any.
    box_rows: Option<u32>,
}

impl Function {
    pub fn load(context: &Arc<Context>, key: &Key, cubin: &[u8]) -> Result<Self> {
        use sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as SHARED_BYTES;
        let (threads, shared_bytes) = (key.threads(), key.shared_bytes());
        let module = Module::load(context, cubin)?;
        // SAFETY: the function's module is loaded.
        context.run(|| unsafe {
            result::function::set_function_attribute(module.function, SHARED_BYTES, shared_bytes as i32)
        })?;
        Ok(Function { module, threads, shared_bytes, box_rows: key.box_rows() })
    }

    /// Calls `consume` with a launch's description, whose pointers are good until it returns. Every kernel takes the
    /// params, then one view for each of its operands, and at most the tensor maps after those.
    pub fn describe(
        &self,
        mut arguments: Arguments,
        consume: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> sys::CUresult,
    ) -> Result<(), DriverError> {
        let mut pointers = [(&raw mut arguments.params).cast::<c_void>(); 1 + MOST_OPERANDS + STREAMED.len()];
        pointers[1..]
            .iter_mut()
            .zip(&mut arguments.views)
            .for_each(|(pointer, view)| *pointer = (&raw mut *view).cast());
        let mut maps = [sys::CUtensorMap { opaque: [0; 16] }; STREAMED.len()];
        for ((map, streamed), pointer) in
            maps.iter_mut().zip(arguments.streamed).zip(&mut pointers[1 + arguments.operands..])
        {
            if let (Some((place, width)), Some(rows)) = (streamed, self.box_rows) {
                arguments.views[place].map(map, width, rows)?;
            }
            *pointer = (&raw mut *map).cast();
        }
        consume(&sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.module.function,
            gridDimX: arguments.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            kernelParams: pointers.as_mut_ptr(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        })
        .result()
    }

    /// Launches in the current context. With `overlap`, the kernel starts up while the one before it still runs.
    ///
    /// # Safety
    /// The views must cover what the launch that `arguments` came from touches.
    pub unsafe fn launch(&self, arguments: Arguments, overlap: bool, stream: Stream) -> Result<(), DriverError> {
        // SAFETY: zero is a valid value of the plain C union.
        let mut value: sys::CUlaunchAttributeValue = unsafe { std::mem::zeroed() };
        value.programmaticStreamSerializationAllowed = 1;
        let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let mut attribute = sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let config = sys::CUlaunchConfig {
            gridDimX: arguments.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream.0,
            attrs: &mut attribute,
            numAttrs: overlap.into(),
        };
        // SAFETY: the description lists the kernel's own arguments, and the caller vouches for the memory.
        self.describe(arguments, |kernel| unsafe {
            sys::cuLaunchKernelEx(&config, self.module.function, kernel.kernelParams, ptr::null_mut())
        })
    }
}

/// `View` in `view.cuh`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(crate) struct View {
    /// The offset in bytes, until the memory's address is added to it.
    pub data: u64,
    batch_stride: u64,
    head_stride: u64,
    token_stride: u32,
    format: u32,
}

impl View {
    fn new(operand: &Operand) -> Result<Self> {
        let size = operand.dtype.size() as u64;
        let [batch_stride, token_stride, head_stride] = operand.strides.map(|stride| stride * size);
        Error::check_limit(
            format_args!("the bytes between tokens of `{}`", operand.name),
            token_stride,
            u32::MAX.into(),
        )?;
        let format = match operand.dtype {
            DType::F16 => 0,
            DType::Bf16 => 1,
            DType::F32 | DType::I32 => 2,
            _ => 3,
        };
        Ok(View { data: operand.offset * size, batch_stride, head_stride, token_stride: token_stride as u32, format })
    }

    /// Describes this view's rows of `width` elements as `TensorMap` in `hopper.cuh` expects, for boxes of `rows` rows.
    /// Kernels read only rows that exist, so the last three axes need no bounds. The address has to be mapped even so,
    /// since a copy that hangs over its box can touch it.
    fn map(&self, map: &mut sys::CUtensorMap, width: u32, rows: u32) -> Result<(), DriverError> {
        const UNBOUNDED: u64 = 1 << 31;
        let token_stride = u64::from(self.token_stride);
        // SAFETY: the arrays have the lengths that four axes need, and the driver only reads them.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                5,
                self.data as *mut c_void,
                [width.into(), rows.into(), UNBOUNDED, UNBOUNDED, UNBOUNDED].as_ptr(),
                [token_stride, token_stride, self.head_stride, self.batch_stride].as_ptr(),
                [64, rows, 1, 1, 1].as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()
    }
}

/// A launch's arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Arguments {
    blocks: u32,
    pub params: Params,
    pub views: [View; MOST_OPERANDS],
    operands: usize,
    /// Which view each of [`STREAMED`] is, unless it is empty, and the elements of its rows.
    streamed: [Option<(usize, u32)>; STREAMED.len()],
}

impl Arguments {
    /// The arguments, and which view each operand of the launch is.
    pub fn new(launch: &Launch) -> Result<(Self, Vec<usize>)> {
        let (mut views, mut streamed) = ([View::default(); MOST_OPERANDS], [None; STREAMED.len()]);
        let place = |operand: &Operand| {
            let index = launch.kernel.operands().iter().position(|&name| name == operand.name);
            let index = index.expect("the planner names only a kernel's own operands");
            views[index] = View::new(operand)?;
            if launch.variant.page_size > 0 && STREAMED.contains(&operand.name) {
                Error::check_limit("the bytes between pages", views[index].batch_stride, u32::MAX.into())?;
            }
            if let Some(n) = STREAMED.iter().position(|&name| name == operand.name && !operand.bytes.is_empty()) {
                streamed[n] = Some((index, [launch.variant.head_dim, launch.variant.value_dim][n]));
            }
            Ok(index)
        };
        let places = launch.operands.iter().map(place).collect::<Result<_>>()?;
        Ok((
            Arguments {
                blocks: launch.workgroups,
                params: launch.params,
                views,
                operands: launch.kernel.operands().len(),
                streamed,
            },
            places,
        ))
    }
}
