//! The operator against candle's own matmul and softmax, on the CPU and, with the `cuda` feature, on the GPU.

use std::io::Write;

use candle_core::DType::{BF16, F8E4M3, F16, F32, I64};
use candle_core::{D, DType, Device, IndexOp, Result, Tensor, Var};
use tilefold_candle::{Options, Role, Step, Tensors, Window, attention, check};

fn on_each_device(test: impl Fn(&Device) -> Result<()>) {
    test(&Device::Cpu).unwrap();
    if cfg!(feature = "cuda") {
        // The second has a stream of its own, which does not wait for the default one.
        [Device::new_cuda(0), Device::new_cuda_with_stream(0)].into_iter().try_for_each(|gpu| test(&gpu?)).unwrap();
    } else {
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| std::io::stderr().write_all(b"SKIPPED: CUDA tensors need the `cuda` feature\n").unwrap());
    }
}

/// Numbers in -2..2 that differ with the seed.
fn random(shape: &[usize], dtype: DType, seed: u64, device: &Device) -> Result<Tensor> {
    let mut state = seed;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 40) as f32 / (1 << 22) as f32 - 2.0
    };
    Tensor::from_vec((0..shape.iter().product()).map(|_| next()).collect(), shape, device)?.to_dtype(dtype)
}

fn variable(shape: &[usize], dtype: DType, seed: u64, device: &Device) -> Result<Tensor> {
    Ok(Var::from_tensor(&random(shape, dtype, seed, device)?)?.into_inner())
}

fn plain(q: &Tensor, k: &Tensor, v: &Tensor, sinks: Option<&Tensor>, options: &Options) -> Result<Tensor> {
    biased([q, k, v], sinks, None, options)
}

/// Attention on `[B, S, H, D]` in f32, as a candle model writes it.
fn biased([q, k, v]: [&Tensor; 3], sinks: Option<&Tensor>, bias: Option<&Tensor>, options: &Options) -> Result<Tensor> {
    let ((batch, queries, heads, dim), keys) = (q.dims4()?, k.dim(1)?);
    let by_head = |x: &Tensor| {
        let x = x.to_dtype(F32)?.transpose(1, 2)?.contiguous()?;
        let (_, own, tokens, width) = x.dims4()?;
        Tensor::cat(&vec![&x; heads / own], 2)?.reshape((batch, heads, tokens, width))
    };
    let mut scores =
        (by_head(q)?.matmul(&by_head(k)?.t()?)? * options.scale.map_or((dim as f64).powf(-0.5), f64::from))?;
    if let Some(cap) = options.softcap.map(f64::from) {
        scores = ((scores / cap)?.tanh()? * cap)?;
    }
    if let Some(bias) = bias {
        scores = scores.broadcast_add(&bias.to_dtype(F32)?)?;
    }
    let left = options.window.left.unwrap_or(!0) as usize;
    let sees = |position: usize, key: usize| !options.causal || key <= position && position - key <= left;
    let mask = (0..queries * keys).map(|n| if sees(n / keys + keys - queries, n % keys) { 0.0 } else { f32::MIN });
    scores = scores.broadcast_add(&Tensor::from_vec(mask.collect(), (queries, keys), q.device())?)?;
    let weights = scores.exp()?;
    let mut sums = weights.sum_keepdim(D::Minus1)?;
    if let Some(sinks) = sinks {
        sums = sums.broadcast_add(&sinks.exp()?.reshape((heads, 1, 1))?)?;
    }
    weights.broadcast_div(&sums)?.matmul(&by_head(v)?)?.transpose(1, 2)
}

#[track_caller]
fn assert_close(found: &Tensor, wanted: &Tensor, tolerance: f32) {
    assert_eq!(found.dims(), wanted.dims());
    let norm = |x: Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let [found, wanted] = [found, wanted].map(|x| x.to_dtype(F32).unwrap());
    let error = norm((found - &wanted).unwrap()).unwrap() / norm(wanted).unwrap();
    assert!(error <= tolerance, "off by {error}");
}

/// Holds the output and each leaf's gradient to the library's tolerances.
#[track_caller]
fn assert_matches(found: &Tensor, wanted: &Tensor, leaves: &[&Tensor]) -> Result<()> {
    let [forward, backward] = match leaves[0].dtype() {
        F16 => [1e-3, 3e-3],
        BF16 => [6e-3, 1.5e-2],
        _ => [2e-5, 1e-4],
    };
    assert_close(found, wanted, forward);
    let weights = random(found.dims(), leaves[0].dtype(), 99, found.device())?.to_dtype(F32)?;
    let [ours, theirs] = [found, wanted].map(|out| (out.to_dtype(F32)? * &weights)?.sum_all()?.backward());
    let (ours, theirs) = (ours?, theirs?);
    for leaf in leaves {
        assert_eq!(ours.get(leaf).unwrap().dtype(), leaf.dtype());
        assert_close(ours.get(leaf).unwrap(), theirs.get(leaf).unwrap(), backward);
    }
    Ok(())
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, naming: &str) {
    let message = outcome.err().expect("it should have failed").to_string();
    assert!(message.contains(naming), "{message}");
}

fn qkv(queries: &[usize], keys: &[usize], dtype: DType, device: &Device) -> Result<[Tensor; 3]> {
    let leaf = |tokens: &[usize], heads, seed| variable(&[tokens, &[heads, 64]].concat(), dtype, seed, device);
    Ok([leaf(queries, 4, 1)?, leaf(keys, 2, 2)?, leaf(keys, 2, 3)?])
}

#[test]
fn dense_outputs_and_gradients_match_in_each_dtype() {
    on_each_device(|device| {
        for dtype in [BF16, F16, F32] {
            let [q, k, v] = qkv(&[2, 37], &[2, 50], dtype, device)?;
            let out = attention(&Tensors::qkv(&q, &k, &v), &Options::causal());
            if dtype == F32 && device.is_cuda() {
                assert_fails(out, "f16 and bf16");
                continue;
            }
            let out = out?;
            assert_eq!(out.dtype(), dtype);
            assert_matches(&out, &plain(&q, &k, &v, None, &Options::causal())?, &[&q, &k, &v])?;
        }
        Ok(())
    });
}

#[test]
fn options_and_the_gradient_of_sinks_match() {
    on_each_device(|device| {
        let window = Window { left: Some(11), right: None };
        let options = Options { scale: Some(0.2), softcap: Some(3.0), window, f32_output: true, ..Options::causal() };
        let ([q, k, v], sinks) = (qkv(&[2, 37], &[2, 50], BF16, device)?, variable(&[4], F32, 4, device)?);
        let out = attention(&Tensors::qkv(&q, &k, &v).with(Role::Sinks, &sinks), &options)?;
        assert_eq!(out.dtype(), F32);
        let wanted = plain(&q, &k, &v, Some(&sinks), &options)?;
        // A graph can be differentiated again, and by several threads at once.
        let matches = || assert_matches(&out, &wanted, &[&q, &k, &v, &sinks]);
        device.synchronize()?;
        std::thread::scope(|scope| [scope.spawn(matches), scope.spawn(matches)].map(|thread| thread.join().unwrap()))
            .into_iter()
            .collect()
    });
}

#[test]
fn offsets_and_strides_are_honoured() {
    on_each_device(|device| {
        // Heads before tokens in one fused projection, at an aligned and at an odd offset.
        for start in [8, 1] {
            let fused = variable(&[3, 8, 45, 72], BF16, 1, device)?;
            let rows = fused.i((1.., .., 3..40, start..start + 64))?.transpose(1, 2)?;
            let [q, k, v] = [rows.i((.., .., ..4))?, rows.i((.., .., 4..6))?, rows.i((.., .., 6..))?];
            let out = attention(&Tensors::qkv(&q, &k, &v), &Options::causal())?;
            assert_matches(&out, &plain(&q, &k, &v, None, &Options::causal())?, &[&fused])?;
        }
        // Keys that are stored transposed and shared by the batch, and are the only input with a gradient.
        let stored = variable(&[1, 2, 64, 50], BF16, 2, device)?;
        let k = stored.permute((0, 3, 1, 2))?.broadcast_as((2, 50, 2, 64))?;
        let [q, _, v] = qkv(&[2, 37], &[2, 50], BF16, device)?.map(|tensor| tensor.detach());
        let out = attention(&Tensors::qkv(&q, &k, &v), &Options::causal())?;
        assert_matches(&out, &plain(&q, &k, &v, None, &Options::causal())?, &[&stored])
    });
}

#[test]
fn packed_sequences_match_with_each_type_of_index() {
    on_each_device(|device| {
        let [q, k, v] = qkv(&[60], &[60], BF16, device)?;
        let each = [0..7, 7..60].map(|rows| {
            let [q, k, v] = [&q, &k, &v].map(|x| x.i(rows.clone()).unwrap().unsqueeze(0).unwrap());
            plain(&q, &k, &v, None, &Options::causal()).unwrap().squeeze(0).unwrap()
        });
        let unsigned = Tensor::new(&[9u32, 0, 7, 7, 60], device)?.i(1..)?;
        for starts in [unsigned.to_dtype(I64)?, unsigned, Tensor::new(&[0i32, 7, 7, 60], device)?] {
            let inputs = Tensors::qkv(&q, &k, &v).with(Role::CuSeqlensQ, &starts).with(Role::CuSeqlensK, &starts);
            assert_matches(&attention(&inputs, &Options::causal())?, &Tensor::cat(&each, 0)?, &[&q, &k, &v])?;
        }
        Ok(())
    });
}

#[test]
fn layers_of_a_step_append_to_their_paged_caches_and_read_them() {
    on_each_device(|device| {
        let table = Tensor::new(&[[3i64, 0, -1]], device)?;
        let mut step = Step::new();
        let [long, short] = [20u32, 17].map(|length| (length as usize, Tensor::new(&[length], device).unwrap()));
        for (layer, (cached, lengths)) in (0..).zip([&long, &long, &short, &long]) {
            // K and V in one pool, with heads before tokens.
            let pool = random(&[4, 2, 2, 16, 64], BF16, 10 + layer, device)?;
            let caches = [pool.i((.., 0))?.transpose(1, 2)?, pool.i((.., 1))?.transpose(1, 2)?];
            let history = |n: usize, length: usize| {
                Tensor::cat(&[caches[n].i(3)?, caches[n].i(0)?], 0)?.i(..length)?.unsqueeze(0)?.contiguous()
            };
            let [q, k, v] = qkv(&[1, 1], &[1, 1], BF16, device)?;
            let keys = Tensor::cat(&[&history(0, *cached)?, &k], 1)?;
            let values = Tensor::cat(&[&history(1, *cached)?, &v], 1)?;
            let inputs = Tensors::qkv(&q, &k, &v)
                .with(Role::KCache, &caches[0])
                .with(Role::VCache, &caches[1])
                .with(Role::BlockTable, &table)
                .with(Role::CacheSeqlens, lengths);
            let out = step.attention(&inputs, &Options::causal())?;
            assert_close(&out, &plain(&q, &keys, &values, None, &Options::causal())?, 6e-3);
            assert_close(&history(0, cached + 1)?, &keys, 0.0);
            assert_close(&history(1, cached + 1)?, &values, 0.0);
            assert_fails(out.backward(), "a KV cache");

            // It would be page 0 if it were cut to 32 bits.
            let bad = Tensor::new(&[[3i64, 1 << 32, -1]], device)?;
            let outcome = attention(&inputs.with(Role::BlockTable, &bad), &Options::causal());
            assert_fails(outcome.and_then(|_| check(device)), "block_table");
            check(device)?;
        }
        Ok(())
    });
}

#[test]
fn a_broadcast_bias_has_a_gradient() {
    on_each_device(|device| {
        let ([q, k, v], stored) = (qkv(&[2, 37], &[2, 50], BF16, device)?, variable(&[4, 50, 37], BF16, 4, device)?);
        for bias in [stored.t()?, stored.t()?.broadcast_left(2)?] {
            let out = attention(&Tensors::qkv(&q, &k, &v).with(Role::Bias, &bias), &Options::causal())?;
            assert_matches(
                &out,
                &biased([&q, &k, &v], None, Some(&bias), &Options::causal())?,
                &[&q, &k, &v, &stored],
            )?;
        }
        Ok(())
    });
}

#[test]
fn masks_chunks_and_prefixes_match() {
    on_each_device(|device| {
        let [q, k, v] = qkv(&[1, 37], &[1, 50], BF16, device)?;
        let mask = |sees: fn(usize, usize) -> bool| {
            Tensor::from_iter((0..37 * 50).map(|n| u8::from(sees(n / 50 + 13, n % 50))), device)?.reshape((37, 50))
        };
        let (scattered, prefix) = (mask(|position, key| position * key % 3 == 0)?, Tensor::new(&[30u32], device)?);
        let (spread, chunked) = (scattered.broadcast_left((1, 4))?, Options { chunk: Some(9), ..Options::default() });
        let (inputs, mut step) = (|| Tensors::qkv(&q, &k, &v), Step::new());
        let others = scattered.eq(0u8)?.maximum(&mask(|_, key| key == 0)?)?.broadcast_left((1, 4))?;
        for (inputs, options, seen) in [
            (inputs().with(Role::Mask, &spread), Options::default(), scattered.clone()),
            (inputs().with(Role::Mask, &others), Options::default(), others.clone()),
            (inputs(), chunked, mask(|position, key| position / 9 == key / 9)?),
            (inputs().with(Role::PrefixLens, &prefix), Options::causal(), mask(|at, key| key <= at || key < 30)?),
        ] {
            let wanted = biased([&q, &k, &v], None, Some(&seen.to_dtype(F32)?.log()?), &Options::default())?;
            assert_close(&step.attention(&inputs, &options)?, &wanted, 6e-3);
        }
        Ok(())
    });
}

#[test]
fn an_8_bit_latent_cache_is_appended_to_and_read() {
    on_each_device(|device| {
        // On the CPU, since candle converts to f8e4m3 only on some GPUs.
        let narrow = |x: &Tensor| x.to_device(&Device::Cpu)?.to_dtype(F32)?.to_dtype(F8E4M3);
        let cache = narrow(&random(&[1, 16, 2, 64], F32, 5, device)?)?.to_device(device)?;
        let [q, k, _] = qkv(&[1, 1], &[1, 1], BF16, device)?;
        let (lengths, scale) = (Tensor::new(&[15u32], device)?, Tensor::new(0.5f32, device)?);
        let inputs = [(Role::Q, &q), (Role::K, &k), (Role::KCache, &cache), (Role::CacheSeqlens, &lengths)];
        let inputs = Tensors::from_iter(inputs).with(Role::KScale, &scale);
        let out = attention(&inputs, &Options { latent: Some(32), ..Options::causal() })?;
        let stored = cache.to_device(&Device::Cpu)?.to_dtype(F32)?;
        assert_close(&stored.i((.., 15..))?, &narrow(&(&k * 2.0)?)?, 0.0);
        let keys = (stored * 0.5)?.to_device(device)?;
        assert_close(&out, &plain(&q, &keys, &keys.narrow(3, 0, 32)?, None, &Options::causal())?, 6e-3);
        Ok(())
    });
}

#[test]
fn no_queries_give_an_empty_result() {
    on_each_device(|device| {
        let (q, k) = (Tensor::zeros((1, 0, 4, 64), BF16, device)?, random(&[1, 5, 2, 64], BF16, 1, device)?);
        assert_eq!(attention(&Tensors::qkv(&q, &k, &k), &Options::causal())?.dims(), q.dims());
        Ok(())
    });
}

#[test]
fn bad_input_is_named() {
    on_each_device(|device| {
        let [q, k, v] = qkv(&[2, 37], &[2, 50], BF16, device)?;
        let with = |role, tensor: &Tensor| attention(&Tensors::qkv(&q, &k, &v).with(role, tensor), &Options::causal());
        assert_fails(attention(&Tensors::new(), &Options::causal()), "`q`");
        assert_fails(with(Role::K, &k.to_dtype(DType::F64)?), "`k`: found dtype f64");
        assert_fails(with(Role::V, &v.i((.., 1..))?), "`v`: found shape");
        assert_fails(with(Role::Mask, &Tensor::ones((37, 49), DType::U8, device)?), "`mask`: found shape");
        assert_fails(with(Role::Out, &q), "`out`");
        assert_fails(with(Role::AlibiSlopes, &variable(&[4], F32, 1, device)?)?.backward(), "`alibi_slopes`");
        if device.is_cuda() {
            assert_fails(with(Role::K, &k.to_device(&Device::Cpu)?), "`k`: found a tensor on Cpu");
        }
        Ok(())
    });
}
