// The C library, used as C programs use it.
#include <stdatomic.h>

#include "support.h"

tilefold_device *device;
static void *allocations[512];
static atomic_size_t allocated;

// Drivers stay loaded, or the leak checker would count what their globals still point to.
int dlclose(void *library) { return (void)library, 0; }

_Noreturn void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: %s is false; the last error is \"%s\"\n", file, line, what, tilefold_last_error());
    _Exit(1);
}

void *allocate(size_t bytes) {
    size_t slot = allocated++;
    CHECK(slot < COUNT(allocations));
#ifdef WITH_CUDA
    CHECK(cudaMallocManaged(&allocations[slot], bytes ? bytes : 1, cudaMemAttachGlobal) == cudaSuccess);
#else
    allocations[slot] = malloc(bytes);
#endif
    return allocations[slot];
}

static size_t size_of(tilefold_dtype dtype) {
    return dtype >= TILEFOLD_DTYPE_E4M3 ? 1 : dtype == TILEFOLD_DTYPE_BF16 ? 2 : 4;
}

tilefold_tensor tensor(const char *name, tilefold_dtype dtype, uint32_t rank, const int64_t *shape) {
    tilefold_tensor made = {.name = name, .dtype = dtype, .rank = rank, .shape = shape};
    made.data = allocate(elements(made) * size_of(dtype));
    for (size_t n = 0; n < elements(made); n++) set(made, n, 4.0 * rand() / RAND_MAX - 2);
    return made;
}

tilefold_tensor named(const char *name, tilefold_tensor tensor) {
    tensor.name = name;
    return tensor;
}

tilefold_tensor view(const char *name, tilefold_tensor of, int64_t start, const int64_t *shape,
                     const int64_t *strides) {
    return (tilefold_tensor){name, (char *)of.data + start * size_of(of.dtype), of.dtype, of.rank, shape, strides};
}

size_t elements(tilefold_tensor tensor) {
    size_t count = 1;
    for (uint32_t axis = 0; axis < tensor.rank; axis++) count *= tensor.shape[axis];
    return count;
}

static size_t position(tilefold_tensor tensor, size_t n) {
    if (!tensor.strides) return n;
    size_t at = 0;
    for (uint32_t axis = tensor.rank; axis-- > 0; n /= tensor.shape[axis]) {
        at += n % tensor.shape[axis] * tensor.strides[axis];
    }
    return at;
}

typedef union {
    float value;
    uint32_t bits;
} Float;

double get(tilefold_tensor tensor, size_t n) {
    size_t at = position(tensor, n);
    switch (tensor.dtype) {
    case TILEFOLD_DTYPE_BF16: return (Float){.bits = (uint32_t)((uint16_t *)tensor.data)[at] << 16}.value;
    case TILEFOLD_DTYPE_F32: return ((float *)tensor.data)[at];
    case TILEFOLD_DTYPE_I32: return ((int32_t *)tensor.data)[at];
    default: return ((int8_t *)tensor.data)[at];
    }
}

void set(tilefold_tensor tensor, size_t n, double value) {
    size_t at = position(tensor, n);
    switch (tensor.dtype) {
    case TILEFOLD_DTYPE_BF16: ((uint16_t *)tensor.data)[at] = (Float){.value = value}.bits >> 16; break;
    case TILEFOLD_DTYPE_F32: ((float *)tensor.data)[at] = value; break;
    case TILEFOLD_DTYPE_I32: ((int32_t *)tensor.data)[at] = value; break;
    default: ((int8_t *)tensor.data)[at] = value;
    }
}

double error(tilefold_tensor found, tilefold_tensor wanted) {
    CHECK(elements(found) == elements(wanted));
    double miss = 0, norm = 0;
    for (size_t n = 0; n < elements(wanted); n++) {
        miss += pow(get(found, n) - get(wanted, n), 2);
        norm += pow(get(wanted, n), 2);
    }
    return sqrt(miss / norm);
}

tilefold_status run(const tilefold_plan *plan, const tilefold_tensor *tensors, size_t count) {
#ifdef WITH_CUDA
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
    size_t bytes = tilefold_plan_workspace_bytes(plan);
    tilefold_status status = tilefold_run(plan, TILEFOLD_STAGE_ALL, tensors, count, allocate(bytes), bytes, stream);
    CHECK(cudaStreamSynchronize(stream) == cudaSuccess && cudaStreamDestroy(stream) == cudaSuccess);
    return status ? status : tilefold_device_check(device);
#else
    return tilefold_run_host(plan, tensors, count);
#endif
}

tilefold_status call(tilefold_operation operation, const tilefold_tensor *tensors, size_t count,
                     const tilefold_options *options) {
    tilefold_plan *plan;
    tilefold_status status = tilefold_plan_create(device, operation, tensors, count, options, &plan);
    CHECK((status == TILEFOLD_OK) == (plan != NULL));
    if (plan) status = run(plan, tensors, count);
    tilefold_plan_destroy(plan);
    return status;
}

int main(void) {
#ifdef WITH_CUDA
    OK(tilefold_device_open_cuda(0, &device));
#else
    OK(tilefold_device_open_wgpu(&device));
#endif
    test_operations();
    test_errors();
    printf("tilefold %s passed the C tests on %s\n", tilefold_version(), tilefold_device_name(device));
    tilefold_device_close(device);
    while (allocated > 0) {
#ifdef WITH_CUDA
        cudaFree(allocations[--allocated]);
#else
        free(allocations[--allocated]);
#endif
    }
    return 0;
}
