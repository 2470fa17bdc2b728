//! Bad input is a typed error that names the cause.

use tilefold::Role::*;
use tilefold::{DType, Device, Dropout, Error, Family, Layout, Operation, Options, Problem, Role, Stage, Tensors, f16};
use tilefold_conformance::{Batch, Case, Storage, indices};

use crate::subjects;

fn f16s(shape: &[usize]) -> Layout {
    Layout::contiguous(DType::F16, shape)
}

fn dense() -> Tensors<Layout> {
    Tensors::qkv(f16s(&[2, 5, 4, 64]), f16s(&[2, 7, 2, 64]), f16s(&[2, 7, 2, 64]))
}

fn paged() -> Tensors<Layout> {
    Batch::new(&[[1, 20]; 2]).stored(Storage::Paged(16)).appending().tensors().map(|tensor| tensor.layout().clone())
}

fn without(mut layouts: Tensors<Layout>, role: Role) -> Tensors<Layout> {
    layouts.take(role);
    layouts
}

fn message(layouts: Tensors<Layout>, options: Options) -> String {
    Problem::new(Operation::Forward, layouts, &options).unwrap_err().to_string()
}

#[test]
fn a_bad_tensor_is_named_with_what_was_found_and_expected() {
    let strided = |strides: &[usize]| Layout::strided(DType::F16, &[2, 5, 4, 64], strides, 0).unwrap();
    let ints = |shape: &[usize]| Layout::contiguous(DType::I32, shape);
    for (layouts, wanted) in [
        (without(dense(), V), "`v`: found nothing, expected a tensor of shape [B = 2, keys = 7, Hkv = 2, Dv]"),
        (dense().with(K, f16s(&[2, 7, 2, 32])), "`k`: found shape [2, 7, 2, 32], expected [B = 2, keys, Hkv, D = 64]"),
        (dense().with(K, Layout::contiguous(DType::Bf16, &[2, 7, 2, 64])), "`k`: found dtype bf16, expected f16"),
        (dense().with(Q, f16s(&[2, 5, 3, 64])), "`k`: found 2 heads, expected a divisor of the 3 heads"),
        (dense().with(Q, f16s(&[10, 4, 64])), "together with `cu_seqlens_q`"),
        (
            dense().with(Q, strided(&[2560, 512, 128, 2])),
            "`q`: found strides [2560, 512, 128, 2], expected a last stride of 1",
        ),
        (dense().with(Out, strided(&[0, 256, 64, 1])), "expected elements that do not overlap"),
        (dense().with(Lse, f16s(&[2, 4, 5])), "`lse`: found dtype f16, expected f32"),
        (dense().with(Sinks, Layout::contiguous(DType::F32, &[2])), "`sinks`: found shape [2], expected [H = 4]"),
        (dense().with(BlockTable, ints(&[2, 1])), "`block_table`: found a tensor, expected none"),
        (
            Tensors::qkv(f16s(&[1, 1, 1, 584]), f16s(&[1, 1, 1, 584]), f16s(&[1, 1, 1, 8])),
            "is 584, past the limit of 576",
        ),
        (dense().with(V, f16s(&[2, 7, 2, 520])), "`v` is 520, past the limit of 512"),
        (dense().with(Q, f16s(&[2, usize::MAX, 4, 64])), "past the limit of 268435456"),
        (without(paged(), CacheSeqlens), "`cache_seqlens`: found nothing"),
        (paged().with(BlockTable, ints(&[3, 2])), "`block_table`: found shape [3, 2], expected [B = 2, max pages]"),
        (paged().with(RotaryCos, f16s(&[9, 33])).with(RotarySin, f16s(&[9, 33])), "at most 32 columns"),
    ] {
        let found = message(layouts, Options::default());
        assert!(found.contains(wanted), "{found}");
    }
}

#[test]
fn a_mask_or_scale_that_does_not_fit_is_named() {
    let [bools, floats] =
        [DType::Bool, DType::F32].map(|dtype| move |shape: &[usize]| Layout::contiguous(dtype, shape));
    let cached = |dtype| {
        let batch = Batch::new(&[[1, 20]; 2]).heads(4, 2, 64).stored(Storage::Paged(16));
        batch.quantised(dtype).tensors().map(|tensor| tensor.layout().clone())
    };
    let plain = Options::default();
    let blocks = |size| Options { block_size: Some(size), ..plain };
    let latent = |width| Options { latent: Some(width), ..plain };
    for (layouts, options, wanted) in [
        (
            dense().with(Bias, f16s(&[2, 5, 7])),
            plain,
            "`bias`: found shape [2, 5, 7], expected [B = 2, H = 4, queries = 5, keys = 7]",
        ),
        (dense().with(Bias, f16s(&[5, 1])), plain, "`bias`: found shape [5, 1]"),
        (dense().with(Bias, f16s(&[1, 2, 4, 5, 7])), plain, "`bias`: found shape [1, 2, 4, 5, 7]"),
        (dense().with(Bias, bools(&[5, 7])), plain, "`bias`: found dtype bool, expected f16 or f32"),
        (dense().with(Mask, f16s(&[5, 7])), plain, "`mask`: found dtype f16, expected bool"),
        (dense().with(Mask, bools(&[])), plain, "`mask`: found shape []"),
        (
            dense().with(Mask, bools(&[7])).with(TreeMask, bools(&[5, 5])),
            plain,
            "`tree_mask`: found a tensor beside `mask`",
        ),
        (dense().with(TreeMask, bools(&[5, 7])), plain, "`tree_mask`: found shape [5, 7]"),
        (dense().with(BlockMask, bools(&[1, 1])), plain, "`block_size`: found nothing"),
        (dense().with(BlockMask, bools(&[2, 1])), blocks([2, 16]), "query blocks = 3, key blocks = 1]"),
        (dense().with(BlockMask, bools(&[1, 1])), blocks([8, 8]), "a multiple of 16 keys"),
        (dense(), blocks([16, 16]), "`block_mask`: found nothing"),
        (dense(), Options { chunk: Some(0), ..plain }, "`chunk`: found 0"),
        (
            dense().with(PrefixLens, Layout::contiguous(DType::I32, &[2])),
            Options { chunk: Some(4), ..plain },
            "only one of the two",
        ),
        (
            cached(DType::E4m3).with(KScale, floats(&[4])),
            plain,
            "`k_scale`: found shape [4], expected [B = 2, Hkv = 2]",
        ),
        (without(cached(DType::I8), VScale), plain, "`v_scale`: found nothing"),
        (paged().with(KScale, floats(&[1])), plain, "`k_scale`: found a scale for a `k_cache` of f16"),
        (without(paged(), VCache), plain, "`v_cache`: found nothing, expected a tensor, or the option `latent`"),
        (paged(), latent(32), "`v_cache`: found a tensor, expected none"),
        (without(paged(), VCache), latent(65), "`latent`: found 65, expected 1 to 64"),
        (dense(), latent(32), "`latent`: found 32 without a cache"),
    ] {
        let found = message(layouts, options);
        assert!(found.contains(wanted), "{found}");
    }
}

#[test]
fn a_saved_tensor_of_the_wrong_shape_or_dtype_is_named() {
    let (rows, lse) = (f16s(&[2, 5, 4, 64]), Layout::contiguous(DType::F32, &[2, 4, 5]));
    let saved = || dense().with(Out, rows.clone()).with(Lse, lse.clone()).with(Dout, rows.clone());
    let backward = |layouts| Problem::new(Operation::Backward, layouts, &Options::default());
    backward(saved()).unwrap();
    for (layouts, wanted) in [
        (saved().with(Out, f16s(&[2, 4, 5, 64])), "`out`: found shape [2, 4, 5, 64]"),
        (saved().with(Out, Layout::contiguous(DType::Bf16, rows.shape())), "`out`: found dtype bf16"),
        (saved().with(Lse, Layout::contiguous(DType::F32, &[2, 5, 4])), "`lse`: found shape [2, 5, 4]"),
        (saved().with(Lse, f16s(lse.shape())), "`lse`: found dtype f16, expected f32"),
        (saved().with(Dout, Layout::contiguous(DType::F32, rows.shape())), "`dout`: found dtype f32, expected f16"),
        (without(saved(), Lse), "`lse`: found nothing"),
    ] {
        let found = backward(layouts).unwrap_err().to_string();
        assert!(found.contains(wanted), "{found}");
    }
}

#[test]
fn a_bad_option_is_named() {
    let plain = Options::default();
    for (options, wanted) in [
        (Options { scale: Some(f32::NAN), ..plain }, "`scale`: found NaN"),
        (Options { softcap: Some(-1.0), ..plain }, "`softcap`: found -1"),
        (Options { splits: Some(0), ..plain }, "`splits`: found 0"),
        (Options { splits: Some(2), batch_invariant: true, ..plain }, "1 in batch-invariant mode"),
        (Options { dropout: Some(Dropout { probability: 1.0, seed: 0 }), ..plain }, "`dropout`: found 1"),
    ] {
        let found = message(dense(), options);
        assert!(found.contains(wanted), "{found}");
    }
}

#[test]
fn the_reference_names_a_bad_index_and_its_value() {
    let case = Case::from(Batch::new(&[[2, 3], [4, 5]])).with(CuSeqlensK, indices([0, 9, 8]));
    let device = Device::reference();
    let error = device.attention(&device.upload_all(&case.tensors).unwrap().as_ref(), &case.options).unwrap_err();
    assert_eq!(error.to_string(), "`cu_seqlens_k`: found 9 for sequence 0, expected at least 0 and below 9");
}

#[test]
fn a_bad_index_fails_the_next_read_and_only_that() {
    let case = Case::from(Batch::new(&[[1, 20]; 3]).stored(Storage::Paged(16))).corrupt(BlockTable, 2, 99, 1..2);
    for subject in subjects::all() {
        subject.alone(|| {
            let out = subject
                .device
                .attention(&subject.device.upload_all(&case.tensors).unwrap().as_ref(), &case.options)
                .unwrap()
                .out;
            assert_eq!(out.read().unwrap_err(), Error::BadIndex { tensor: BlockTable, index: 1 });
            assert_eq!(out.to_vec::<f32>().unwrap().iter().filter(|value| value.is_nan()).count(), 64);
        });
    }
}

#[test]
fn misuse_of_a_device_is_refused_and_writes_nothing() {
    for subject in subjects::all() {
        let (device, options) = (&subject.device, Options { kernels: Some(subject.family), ..Options::default() });
        let x = device.tensor(&[1, 4, 1, 64], &[f16::ONE; 256]).unwrap();
        let foreign = Device::reference().tensor(&[1, 4, 1, 64], &[f16::ONE; 256]).unwrap();
        let refusal =
            |tensors: Tensors<_>, options| device.run(Operation::Forward, &tensors, &options).unwrap_err().to_string();
        assert!(refusal(Tensors::qkv(&x, &foreign, &x), options).contains("`k`: found a tensor of another device"));
        assert!(refusal(Tensors::qkv(&x, &x, &x).with(Out, &x), options).starts_with("`out`: found the "));
        let other = if subject.family.is_cuda() { Family::Core } else { Family::Mma };
        assert!(
            refusal(Tensors::qkv(&x, &x, &x), Options { kernels: Some(other), ..options })
                .contains(&format!("not `{other}`"))
        );
        assert!(
            refusal(Tensors::qkv(&x, &x, &x), Options { tile: "3x5,1x7,1,1,1".parse().ok(), ..options })
                .contains("`tile`")
        );
        assert!(x.view(f16s(&[257])).is_err() && x.write(&[0.0f32; 256]).is_err());
        assert!(matches!(device.zeros(&f16s(&[1 << 46])), Err(Error::OutOfMemory(_) | Error::Limit { .. })));

        let layouts = Tensors::qkv(&x, &x, &x).map(|tensor| tensor.layout().clone());
        let plan = device.plan(&Problem::new(Operation::Forward, layouts, &options).unwrap()).unwrap();
        assert!(
            plan.run(Stage::All, &Tensors::qkv(&x, &x, &x)).unwrap_err().to_string().contains("`out`: found nothing")
        );
        assert_eq!(subject.alone(|| x.to_vec::<f32>()).unwrap(), [1.0; 256]);
    }
}

#[test]
fn a_lost_device_is_an_error() {
    let Some(device) = subjects::wgpu_device(|_| {}, |_| {}) else { return };
    let x = device.tensor(&[1, 4, 1, 64], &[f16::ONE; 256]).unwrap();
    device.as_wgpu().unwrap().device().destroy();
    let outcome = device.attention(&Tensors::qkv(&x, &x, &x), &Options::default()).and_then(|result| result.out.read());
    assert!(matches!(outcome, Err(Error::Device(_))), "{outcome:?}");
}
