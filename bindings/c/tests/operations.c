// Each operation gives the right numbers. examples/autograd checks the backward pass.
#include <pthread.h>

#include "support.h"

enum { S = 40, H = 4, HKV = 2, D = 64, ROW = HKV * D, PAGE = 16 };
static const double TOLERANCE = 6e-3;

// Attention of the last queries of one sequence, written out, where each sees `left` earlier keys and none later.
static tilefold_tensor naive(tilefold_tensor q, tilefold_tensor k, tilefold_tensor v, double scale, int left) {
    tilefold_tensor out = tensor("out", TILEFOLD_DTYPE_F32, q.rank, q.shape);
    int queries = elements(q) / (H * D), keys = elements(k) / ROW;
    for (int row = 0; row < queries * H; row++) {
        int position = row / H + keys - queries, kv_head = row % H / (H / HKV);
        double sum = 0, weighted[D] = {0};
        for (int j = position > left ? position - left : 0; j <= position; j++) {
            double score = 0;
            for (int e = 0; e < D; e++) score += get(q, row * D + e) * get(k, j * ROW + kv_head * D + e);
            sum += exp(score * scale);
            for (int e = 0; e < D; e++) weighted[e] += exp(score * scale) * get(v, j * ROW + kv_head * D + e);
        }
        for (int e = 0; e < D; e++) set(out, row * D + e, weighted[e] / sum);
    }
    return out;
}

static void strided_views_are_honoured_and_their_gaps_left_alone(void) {
    tilefold_tensor fused = TENSOR("", BF16, 1, S, H + 2 * HKV, D), padded = TENSOR("", BF16, 1, H, S + 1, D);
    const int64_t *strides = AXES(0, (H + 2 * HKV) * D, D, 1);
    tilefold_tensor t[] = {
        view("q", fused, 0, AXES(1, S, H, D), strides),
        view("k", fused, H * D, AXES(1, S, HKV, D), strides),
        view("v", fused, H * D + ROW, AXES(1, S, HKV, D), strides),
        view("out", padded, 0, AXES(1, S, H, D), AXES(0, D, (S + 1) * D, 1)),
    };
    set(padded, S * D, 7);
    OK(call(TILEFOLD_OPERATION_FORWARD, ALL(t),
            OPTIONS(.has_scale = 1, .scale = 0.2f, .has_window = 1, .window_left = 9)));
    CHECK(error(t[3], naive(t[0], t[1], t[2], 0.2, 9)) < TOLERANCE);
    CHECK(get(padded, S * D) == 7);
}

static void two_halves_merge_into_the_whole(void) {
    tilefold_tensor q = TENSOR("q", BF16, 1, 1, H, D), k = TENSOR("k", BF16, 1, S, HKV, D);
    tilefold_tensor v = TENSOR("v", BF16, 1, S, HKV, D);
    tilefold_tensor states[] = {
        TENSOR("out_a", F32, 1, 1, H, D), TENSOR("lse_a", F32, 1, H, 1),   TENSOR("out_b", F32, 1, 1, H, D),
        TENSOR("lse_b", F32, 1, H, 1),    TENSOR("out", BF16, 1, 1, H, D),
    };
    for (int half = 0; half < 2; half++) {
        const int64_t start = half * S / 2 * ROW, *shape = AXES(1, S / 2, HKV, D);
        tilefold_tensor t[] = {q, view("k", k, start, shape, NULL), view("v", v, start, shape, NULL),
                               named("out", states[2 * half]), named("lse", states[2 * half + 1])};
        OK(call(TILEFOLD_OPERATION_FORWARD, ALL(t), NULL));
    }
    OK(call(TILEFOLD_OPERATION_MERGE, ALL(states), NULL));
    CHECK(error(states[4], naive(q, k, v, 0.125, S)) < TOLERANCE);
}

// A prompt is written by slot, its last page is copied, and a decode step appends to the copy.
static void a_paged_cache_is_written_copied_appended_to_and_read(void) {
    tilefold_tensor q = TENSOR("q", BF16, 1, 1, H, D), k = TENSOR("k", BF16, S, HKV, D),
                    v = TENSOR("v", BF16, S, HKV, D);
    // K and V alternate in one pool.
    tilefold_tensor pool = TENSOR("", BF16, 5, 2 * PAGE, HKV, D);
    const int64_t *shape = AXES(5, PAGE, HKV, D), *strides = AXES(2 * PAGE * ROW, ROW, D, 1);
    tilefold_tensor k_cache = view("k_cache", pool, 0, shape, strides);
    tilefold_tensor v_cache = view("v_cache", pool, PAGE * ROW, shape, strides);
    tilefold_tensor table = TENSOR("block_table", I32, 1, 3), slots = TENSOR("slot_mapping", I32, S);
    for (int page = 0; page < 3; page++) set(table, page, 4 - 2 * page);
    for (int n = 0; n < S; n++) set(slots, n, n < S - 1 ? get(table, n / PAGE) * PAGE + n % PAGE : -1);
    tilefold_tensor write[] = {k, v, k_cache, v_cache, slots};
    OK(call(TILEFOLD_OPERATION_WRITE_CACHE, ALL(write), NULL));

    tilefold_tensor copy[] = {TENSOR("page_copies", I32, 1, 2), k_cache, v_cache};
    set(copy[0], 0, 0), set(copy[0], 1, 3), set(table, 2, 3);
    OK(call(TILEFOLD_OPERATION_COPY_PAGES, ALL(copy), NULL));

    tilefold_tensor length = TENSOR("cache_seqlens", I32, 1), out = TENSOR("out", BF16, 1, 1, H, D);
    tilefold_tensor new_k = view("k", k, (S - 1) * ROW, AXES(1, 1, HKV, D), NULL);
    tilefold_tensor new_v = view("v", v, (S - 1) * ROW, new_k.shape, NULL);
    new_k.rank = new_v.rank = 4;
    set(length, 0, S - 1);
    tilefold_tensor step[] = {q, new_k, new_v, k_cache, v_cache, table, length, out};
    OK(call(TILEFOLD_OPERATION_FORWARD, ALL(step), OPTIONS(.causal = 1)));
    CHECK(error(out, naive(q, k, v, 0.125, S)) < TOLERANCE);
    CHECK(error(view("", v_cache, (6 * PAGE + (S - 1) % PAGE) * ROW, new_v.shape, NULL), new_v) == 0);

    set(table, 1, 99);
    FAILS(call(TILEFOLD_OPERATION_FORWARD, ALL(step), OPTIONS(.causal = 1)), TILEFOLD_BAD_INDEX, "block_table");
    CHECK(isnan(get(out, 0)));
    OK(tilefold_device_check(device));
}

// Each says that a query sees itself and the 9 keys before it.
static void a_mask_and_a_bias_are_broadcast(void) {
    tilefold_tensor q = TENSOR("q", BF16, 1, S, H, D), k = TENSOR("k", BF16, 1, S, HKV, D);
    tilefold_tensor v = TENSOR("v", BF16, 1, S, HKV, D), wanted = naive(q, k, v, 0.125, 9);
    tilefold_tensor mask = TENSOR("mask", BOOL, 1, 1, S, S), bias = TENSOR("bias", F32, S, S);
    for (int n = 0; n < S * S; n++) {
        int is_seen = n % S <= n / S && n % S >= n / S - 9;
        set(mask, n, is_seen), set(bias, n, is_seen ? 3 : -INFINITY);
    }
    tilefold_tensor patterns[] = {view("mask", mask, 0, AXES(1, H, S, S), AXES(0, 0, S, 1)), bias};
    for (size_t n = 0; n < COUNT(patterns); n++) {
        tilefold_tensor t[] = {q, k, v, patterns[n], TENSOR("out", BF16, 1, S, H, D)};
        OK(call(TILEFOLD_OPERATION_FORWARD, ALL(t), NULL));
        CHECK(error(t[4], wanted) < TOLERANCE);
    }
}

static void an_8_bit_latent_cache_is_written_and_read_under_one_scale(void) {
    tilefold_tensor q = TENSOR("q", BF16, 1, 1, H, D), k = TENSOR("k", BF16, S, HKV, D);
    // Both types hold these, once they are divided by the scale.
    for (size_t n = 0; n < elements(k); n++) set(k, n, round(get(k, n) * 4) / 4);
    tilefold_tensor slots = TENSOR("slot_mapping", I32, S), length = TENSOR("cache_seqlens", I32, 1);
    tilefold_tensor scale = tensor("k_scale", TILEFOLD_DTYPE_F32, 0, NULL);
    for (int n = 0; n < S; n++) set(slots, n, n);
    set(length, 0, S), set(scale, 0, 0.25), set(k, 0, 0.25);
    tilefold_tensor caches[] = {TENSOR("k_cache", E4M3, 1, S, HKV, D), TENSOR("k_cache", I8, 1, S, HKV, D)};
    const int bits_of_one[] = {0x38, 1};
    for (size_t n = 0; n < COUNT(caches); n++) {
        tilefold_tensor write[] = {k, caches[n], slots, scale};
        OK(call(TILEFOLD_OPERATION_WRITE_CACHE, ALL(write), NULL));
        CHECK(get(caches[n], 0) == bits_of_one[n]);
        tilefold_tensor t[] = {q, caches[n], length, scale, TENSOR("out", BF16, 1, 1, H, D)};
        OK(call(TILEFOLD_OPERATION_FORWARD, ALL(t), OPTIONS(.latent = D)));
        CHECK(error(t[4], naive(q, k, k, 0.125, S)) < TOLERANCE);
    }
}

static void empty_tensors_need_no_memory(void) {
    tilefold_tensor none = {"k", NULL, TILEFOLD_DTYPE_BF16, 4, AXES(1, 0, HKV, D), NULL};
    tilefold_tensor t[] = {TENSOR("q", BF16, 1, S, H, D), none, named("v", none), TENSOR("out", BF16, 1, S, H, D)};
    OK(call(TILEFOLD_OPERATION_FORWARD, ALL(t), NULL));
    for (size_t n = 0; n < elements(t[3]); n++) CHECK(get(t[3], n) == 0);
}

typedef struct {
    const tilefold_plan *plan;
    tilefold_tensor tensors[4];
} Job;

static void *work(void *pointer) {
    Job *job = pointer;
    CHECK(*tilefold_last_error() == '\0');
    INVALID(run(job->plan, NULL, 4), "tensors");
    for (int round = 0; round < 10; round++) OK(run(job->plan, ALL(job->tensors)));
    return NULL;
}

static void threads_share_a_plan_and_keep_their_own_errors(void) {
    const int64_t *wide = AXES(1, S, H, D), *narrow = AXES(1, S, HKV, D);
    const char *names[] = {"q", "k", "v", "out"};
    Job jobs[4];
    pthread_t threads[COUNT(jobs)];
    for (size_t n = 0; n < 4 * COUNT(jobs); n++) {
        jobs[n / 4].tensors[n % 4] = tensor(names[n % 4], TILEFOLD_DTYPE_BF16, 4, n % 4 % 3 ? narrow : wide);
    }
    tilefold_plan *plan;
    OK(tilefold_plan_create(device, TILEFOLD_OPERATION_FORWARD, ALL(jobs->tensors), OPTIONS(.causal = 1), &plan));
    INVALID(tilefold_device_check(NULL), "device");
    for (size_t n = 0; n < COUNT(jobs); n++) {
        jobs[n].plan = plan;
        CHECK(pthread_create(&threads[n], NULL, work, &jobs[n]) == 0);
    }
    for (size_t n = 0; n < COUNT(jobs); n++) CHECK(pthread_join(threads[n], NULL) == 0);
    CHECK(strstr(tilefold_last_error(), "device"));
    for (Job *job = jobs; job < jobs + COUNT(jobs); job++) {
        CHECK(error(job->tensors[3], naive(job->tensors[0], job->tensors[1], job->tensors[2], 0.125, S)) < TOLERANCE);
    }
    tilefold_plan_destroy(plan);
}

void test_operations(void) {
    strided_views_are_honoured_and_their_gaps_left_alone();
    two_halves_merge_into_the_whole();
    a_paged_cache_is_written_copied_appended_to_and_read();
    a_mask_and_a_bias_are_broadcast();
    an_8_bit_latent_cache_is_written_and_read_under_one_scale();
    empty_tensors_need_no_memory();
    threads_share_a_plan_and_keep_their_own_errors();
}
