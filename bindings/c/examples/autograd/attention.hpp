// tilefold as an autograd function. This is the part to adapt to your own framework.
#pragma once

#include <tilefold.h>

#include <map>
#include <tuple>

#include "framework.hpp"

// Causal attention on q [B, S, H, D] and k, v [B, S, Hkv, D]. It must outlive the variables that it returns.
class Attention {
public:
    Attention() {
        tilefold_device *opened;
#ifdef WITH_CUDA
        check(tilefold_device_open_cuda(0, &opened));
#else
        check(tilefold_device_open_wgpu(&opened));
#endif
        device.reset(opened, tilefold_device_close);
        options.size = sizeof options;
        options.causal = 1;
    }

    const char *device_name() const { return tilefold_device_name(device.get()); }

    Variable operator()(const Variable &q, const Variable &k, const Variable &v) {
        const std::vector<int64_t> &shape = q.value.shape;
        Tensor out = like(q.value), lse = Tensor::empty(DType::F32, {shape[0], shape[2], shape[1]});
        run(TILEFOLD_OPERATION_FORWARD,
            {arg("q", q.value), arg("k", k.value), arg("v", v.value), arg("out", out), arg("lse", lse)});
        // The backward pass needs these five tensors, and no matrix of scores.
        return {out, [this, q, k, v, out, lse](const Tensor &dout) {
                    Tensor dq = like(q.value), dk = like(k.value), dv = like(v.value);
                    run(TILEFOLD_OPERATION_BACKWARD,
                        {arg("q", q.value), arg("k", k.value), arg("v", v.value), arg("out", out), arg("lse", lse),
                         arg("dout", dout), arg("dq", dq), arg("dk", dk), arg("dv", dv)});
                    q.backward(dq);
                    k.backward(dk);
                    v.backward(dv);
                }};
    }

private:
    using Key = std::tuple<tilefold_operation, std::vector<int64_t>, std::vector<int64_t>>;

    std::shared_ptr<tilefold_device> device;
    std::map<Key, std::shared_ptr<tilefold_plan>> plans;
    tilefold_options options{};

    static void check(tilefold_status status) {
        if (status != TILEFOLD_OK) throw std::runtime_error(tilefold_last_error());
    }

    static Tensor like(const Tensor &tensor) { return Tensor::empty(tensor.dtype, tensor.shape); }

    static tilefold_tensor arg(const char *name, const Tensor &tensor) {
        tilefold_dtype dtype = tensor.dtype == DType::Bf16 ? TILEFOLD_DTYPE_BF16 : TILEFOLD_DTYPE_F32;
        return {name,   tensor.data.get(), dtype, static_cast<uint32_t>(tensor.shape.size()), tensor.shape.data(),
                nullptr};
    }

    // Plans once for each operation and each shape of q and k.
    void run(tilefold_operation operation, const std::vector<tilefold_tensor> &tensors) {
        auto shape = [&](int n) { return std::vector<int64_t>(tensors[n].shape, tensors[n].shape + tensors[n].rank); };
        std::shared_ptr<tilefold_plan> &plan = plans[{operation, shape(0), shape(1)}];
        if (!plan) {
            tilefold_plan *made;
            check(tilefold_plan_create(device.get(), operation, tensors.data(), tensors.size(), &options, &made));
            plan.reset(made, tilefold_plan_destroy);
        }
#ifdef WITH_CUDA
        size_t bytes = tilefold_plan_workspace_bytes(plan.get());
        std::shared_ptr<void> workspace = allocate(bytes);
        check(tilefold_run(plan.get(), TILEFOLD_STAGE_ALL, tensors.data(), tensors.size(), workspace.get(), bytes,
                           stream()));
#else
        check(tilefold_run_host(plan.get(), tensors.data(), tensors.size()));
#endif
    }
};
