// Times causal attention through the C library on CUDA, by the method of `tilefold bench`. docs/c.md has the commands.
#include <tilefold.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <thread>

#include "../examples/autograd/framework.hpp"

namespace {

// A workload of cli/data/workloads.json. One query means decode, on pages of 16.
struct Workload {
    const char *name;
    int64_t batch, queries, keys, heads, kv_heads, dim;
    bool backward;
};

const Workload WORKLOADS[] = {
    {"llama8b-8k", 2, 8192, 8192, 32, 8, 128, false},    {"prompt-512", 1, 512, 512, 32, 8, 128, false},
    {"train-gpt2-1k", 16, 1024, 1024, 12, 12, 64, true}, {"decode-1x1k", 1, 1, 1000, 32, 8, 128, false},
    {"decode-1x32k", 1, 1, 32768, 32, 8, 128, false},
};
constexpr int64_t PAGE = 16;

void check_status(tilefold_status status) {
    if (status != TILEFOLD_OK) throw std::runtime_error(tilefold_last_error());
}

double median(std::vector<double> times) {
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

struct Pass {
    tilefold_plan *plan;
    std::shared_ptr<void> workspace;
    // The tensors with each copy of the inputs.
    std::vector<std::vector<tilefold_tensor>> calls;

    void run(tilefold_stage stage, size_t n) const {
        size_t bytes = tilefold_plan_workspace_bytes(plan);
        check_status(tilefold_run(plan, stage, calls[n].data(), calls[n].size(), workspace.get(), bytes, stream()));
    }
};

// The median microseconds of nine replays of what `enqueue` does.
double time_graph(const std::function<void()> &enqueue) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeGlobal));
    enqueue();
    check(cudaStreamEndCapture(stream(), &graph));
    check(cudaGraphInstantiate(&executable, graph, 0));
    cudaEvent_t marks[10];
    for (cudaEvent_t &mark : marks) check(cudaEventCreate(&mark));
    check(cudaStreamSynchronize(stream()));
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    for (cudaEvent_t mark : marks) {
        check(cudaGraphLaunch(executable, stream()));
        check(cudaEventRecord(mark, stream()));
    }
    check(cudaStreamSynchronize(stream()));
    std::vector<double> times;
    for (int n = 0; n < 9; n++) {
        float milliseconds;
        check(cudaEventElapsedTime(&milliseconds, marks[n], marks[n + 1]));
        times.push_back(1e3 * milliseconds);
    }
    return median(times);
}

void measure(tilefold_device *device, const Workload &w, const Tensor &noise) {
    std::mt19937 generator;
    std::vector<Tensor> owned;
    auto make = [&](const char *name, tilefold_dtype dtype, std::vector<int64_t> shape,
                    const void *contents = nullptr) {
        const bool half = dtype == TILEFOLD_DTYPE_BF16;
        Tensor &made = owned.emplace_back(Tensor::empty(half ? DType::Bf16 : DType::F32, std::move(shape)));
        const void *source = half ? static_cast<char *>(noise.data.get()) + generator() % 4096 * 256 : contents;
        if (source) copy(made.data.get(), source, made.size() * (half ? 2 : 4));
        return tilefold_tensor{name, made.data.get(), dtype, uint32_t(made.shape.size()), made.shape.data(), nullptr};
    };
    auto rows = [&](const char *name, int64_t batch, int64_t tokens, int64_t heads) {
        return make(name, TILEFOLD_DTYPE_BF16, {batch, tokens, heads, w.dim});
    };
    auto like_q = [&](const char *name) { return rows(name, w.batch, w.queries, w.heads); };
    auto like_k = [&](const char *name) { return rows(name, w.batch, w.keys, w.kv_heads); };
    const int64_t width = (w.keys + PAGE - 1) / PAGE;
    std::vector<int32_t> table(w.batch * width), lengths(w.batch, w.keys);
    std::iota(table.begin(), table.end(), 0);
    std::shuffle(table.begin(), table.end(), generator);

    // Calls rotate through copies of the inputs, so that the L2 cache is cold.
    const double bytes = 4.0 * w.dim * w.batch * (w.queries * w.heads + w.keys * w.kv_heads);
    const size_t copies = std::min(64.0, std::ceil(256e6 / bytes));
    const tilefold_tensor out = like_q("out"), lse = make("lse", TILEFOLD_DTYPE_F32, {w.batch, w.heads, w.queries});
    const tilefold_tensor dq = like_q("dq"), dk = like_k("dk"), dv = like_k("dv");
    std::vector<Pass> passes(w.backward ? 2 : 1);
    for (size_t n = 0; n < copies; n++) {
        std::vector<tilefold_tensor> call = {like_q("q"), out, lse};
        if (w.queries > 1) {
            call.insert(call.end(), {like_k("k"), like_k("v")});
        } else {
            for (const char *name : {"k_cache", "v_cache"}) call.push_back(rows(name, table.size(), PAGE, w.kv_heads));
            call.push_back(make("block_table", TILEFOLD_DTYPE_I32, {w.batch, width}, table.data()));
            call.push_back(make("cache_seqlens", TILEFOLD_DTYPE_I32, {w.batch}, lengths.data()));
        }
        passes[0].calls.push_back(call);
        if (w.backward) {
            call.insert(call.end(), {like_q("dout"), dq, dk, dv});
            passes[1].calls.push_back(call);
        }
    }

    tilefold_options options{};
    options.size = sizeof options;
    options.causal = 1;
    options.max_query_len = w.queries;
    options.max_key_len = w.keys;
    for (Pass &pass : passes) {
        const tilefold_operation operation =
            &pass == &passes[0] ? TILEFOLD_OPERATION_FORWARD : TILEFOLD_OPERATION_BACKWARD;
        check_status(
            tilefold_plan_create(device, operation, pass.calls[0].data(), pass.calls[0].size(), &options, &pass.plan));
        pass.workspace = allocate(tilefold_plan_workspace_bytes(pass.plan));
        pass.run(TILEFOLD_STAGE_PREPARE, 0);
    }
    auto enqueue = [&](size_t count) {
        for (size_t n = 0; n < count; n++) {
            for (const Pass &pass : passes) pass.run(TILEFOLD_STAGE_COMPUTE, n % copies);
        }
    };
    const double gpu = time_graph([&] { enqueue(copies); }) / copies;
    std::vector<double> host;
    for (int round = 0; round < 5; round++) {
        const auto start = std::chrono::steady_clock::now();
        enqueue(32);
        host.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() /
                       32);
        check_status(tilefold_device_check(device));
    }
    std::printf("%-16s%10.2f%10.2f  %s\n", w.name, gpu, median(host), tilefold_plan_kernels(passes.back().plan));
    for (const Pass &pass : passes) tilefold_plan_destroy(pass.plan);
}

} // namespace

int main() try {
    tilefold_device *device;
    check_status(tilefold_device_open_cuda(0, &device));
    std::mt19937 generator;
    std::normal_distribution<float> normal;
    const Tensor noise = Tensor::bf16({65 << 20}, [&] { return normal(generator); });
    std::printf("%s\n%-16s%10s%10s  kernel\n", tilefold_device_name(device), "workload", "GPU us", "host us");
    for (const Workload &workload : WORKLOADS) measure(device, workload, noise);
    tilefold_device_close(device);
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
