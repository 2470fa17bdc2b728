// Misuse gets a status and a message that names it, and writes nothing.
#include "support.h"

enum { Q, K, V, OUT, TENSORS };
static tilefold_tensor good[TENSORS];

static tilefold_status forward(const tilefold_options *options) {
    return call(TILEFOLD_OPERATION_FORWARD, ALL(good), options);
}

// The good tensors, with one field of one changed.
#define WITH(index, field, value) (memcpy(changed, good, sizeof good), changed[index].field = (value), changed), TENSORS
static tilefold_tensor changed[TENSORS];

static void null_handles(void) {
    tilefold_plan *plan;
    tilefold_device *other = device;
    INVALID(tilefold_device_open_wgpu(NULL), "null");
    INVALID(tilefold_device_open_cuda(0, NULL), "null");
    INVALID(tilefold_device_open_cuda(-1, &other), "ordinal");
    CHECK(!other && tilefold_device_open_cuda(1000, &other) != TILEFOLD_OK && !other);
    INVALID(tilefold_plan_create(NULL, TILEFOLD_OPERATION_FORWARD, ALL(good), NULL, &plan), "device");
    INVALID(tilefold_plan_create(device, TILEFOLD_OPERATION_FORWARD, ALL(good), NULL, NULL), "plan");
    INVALID(run(NULL, ALL(good)), "plan");
    CHECK(!*tilefold_device_name(NULL) && !*tilefold_plan_kernels(NULL) && !tilefold_plan_workspace_bytes(NULL));
    tilefold_plan_destroy(NULL);
    tilefold_device_close(NULL);
}

static void bad_tensors(void) {
    const tilefold_operation op = TILEFOLD_OPERATION_FORWARD;
    INVALID(call(0, ALL(good), NULL), "operation");
    INVALID(call(99, ALL(good), NULL), "operation");
    INVALID(call(op, NULL, TENSORS, NULL), "tensors");
    INVALID(call(op, good, SIZE_MAX, NULL), "count");
    INVALID(call(op, good, 0, NULL), "`q`");
    INVALID(call(op, good, TENSORS - 1, NULL), "`out`");
    INVALID(call(op, WITH(K, name, NULL), NULL), "name");
    INVALID(call(op, WITH(K, name, "keys"), NULL), "k_cache");
    INVALID(call(op, WITH(K, name, "\xff"), NULL), "UTF-8");
    INVALID(call(op, WITH(K, name, "q"), NULL), "two tensors");
    INVALID(call(op, WITH(K, dtype, 0), NULL), "TILEFOLD_DTYPE_");
    INVALID(call(op, WITH(K, dtype, TILEFOLD_DTYPE_F16), NULL), "expected bf16");
    INVALID(call(op, WITH(K, shape, NULL), NULL), "`k`");
    INVALID(call(op, WITH(K, shape, AXES(1, -400, 2, 64)), NULL), "negative");
    INVALID(call(op, WITH(K, strides, AXES(0, -128, 64, 1)), NULL), "negative");
    INVALID(call(op, WITH(K, rank, 0), NULL), "`k`");
    INVALID(call(op, WITH(OUT, strides, AXES(0, 0, 64, 1)), NULL), "overlap");
    FAILS(call(op, WITH(K, rank, 1 << 30), NULL), TILEFOLD_LIMIT, "rank");
    FAILS(call(op, WITH(Q, shape, AXES(1, INT64_MAX, 4, 64)), NULL), TILEFOLD_LIMIT, "`q`");
}

static void bad_options(void) {
    INVALID(forward(&(tilefold_options){.causal = 1}), "sizeof(tilefold_options)");
    INVALID(forward(&(tilefold_options){.size = 1 << 30}), "sizeof(tilefold_options)");
    INVALID(forward(OPTIONS(.alignment = 2)), "alignment");
    INVALID(forward(OPTIONS(.scale = 0.5f)), "has_scale");
    INVALID(forward(OPTIONS(.window_left = 100)), "has_window");
    INVALID(forward(OPTIONS(.has_window = 1, .window_left = -2)), "window_left");
    INVALID(forward(OPTIONS(.has_scale = 1, .scale = NAN)), "scale");
    INVALID(forward(OPTIONS(.dropout_probability = 1)), "dropout");
    INVALID(forward(OPTIONS(.block_queries = 16)), "block_size");
    INVALID(forward(OPTIONS(.block_queries = 16, .block_keys = 16)), "`block_mask`");
    INVALID(forward(OPTIONS(.latent = 32)), "without a cache");
    INVALID(forward(OPTIONS(.kernels = "fastest")), "kernels");
}

static void a_later_headers_options_work_unless_a_new_field_is_set(void) {
    struct {
        tilefold_options known;
        uint64_t added;
    } later = {{.size = sizeof later}, 0};
    tilefold_plan *plan;
    OK(tilefold_plan_create(device, TILEFOLD_OPERATION_FORWARD, ALL(good), &later.known, &plan));
    tilefold_plan_destroy(plan);
    later.added = 1;
    FAILS(forward(&later.known), TILEFOLD_UNSUPPORTED, "later version");
}

static void runs_that_differ_from_their_plan(void) {
    tilefold_plan *plan;
    OK(tilefold_plan_create(device, TILEFOLD_OPERATION_FORWARD, WITH(Q, data, NULL), OPTIONS(.splits = 2), &plan));
    CHECK(*tilefold_plan_kernels(plan));
    INVALID(run(plan, WITH(V, data, NULL)), "`v`");
    INVALID(run(plan, WITH(K, shape, AXES(1, 399, 2, 64))), "planned");
    INVALID(run(plan, WITH(K, strides, AXES(0, 64, 400 * 64, 1))), "planned");
    INVALID(run(plan, WITH(OUT, dtype, TILEFOLD_DTYPE_F32)), "planned");
    INVALID(run(plan, good, TENSORS - 1), "`out`");
    tilefold_tensor more[] = {good[Q], good[K], good[V], good[OUT], TENSOR("sinks", F32, 4)};
    INVALID(run(plan, ALL(more)), "`sinks`");
    INVALID(tilefold_run(plan, 3, ALL(good), NULL, 0, NULL), "stage");
#ifdef WITH_CUDA
    size_t bytes = tilefold_plan_workspace_bytes(plan);
    char *workspace = allocate(bytes + 4);
    INVALID(tilefold_run(plan, TILEFOLD_STAGE_ALL, ALL(good), workspace, bytes - 1, NULL), "workspace");
    INVALID(tilefold_run(plan, TILEFOLD_STAGE_ALL, ALL(good), NULL, bytes, NULL), "workspace");
    INVALID(tilefold_run(plan, TILEFOLD_STAGE_ALL, ALL(good), workspace + 4, bytes, NULL), "workspace");
    INVALID(run(plan, WITH(OUT, data, good[Q].data)), "memory of its own");
    INVALID(tilefold_run_host(plan, ALL(good)), "use tilefold_run ");
#else
    INVALID(tilefold_run(plan, TILEFOLD_STAGE_ALL, ALL(good), NULL, 0, NULL), "use tilefold_run_host");
    puts("SKIPPED: device pointers, streams and workspaces need the CUDA toolkit and a GPU");
#endif
    tilefold_plan_destroy(plan);
}

void test_errors(void) {
    good[Q] = TENSOR("q", BF16, 1, 40, 4, 64);
    good[K] = TENSOR("k", BF16, 1, 400, 2, 64);
    good[V] = TENSOR("v", BF16, 1, 400, 2, 64);
    good[OUT] = TENSOR("out", BF16, 1, 40, 4, 64);
    for (size_t n = 0; n < elements(good[OUT]); n++) set(good[OUT], n, 7);
    null_handles();
    bad_tensors();
    bad_options();
    a_later_headers_options_work_unless_a_new_field_is_set();
    runs_that_differ_from_their_plan();
    for (size_t n = 0; n < elements(good[OUT]); n++) CHECK(get(good[OUT], n) == 7);
}
