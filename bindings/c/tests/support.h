// What the C tests share: a device, tensors that it can reach, and checks.
//
// With WITH_CUDA they run on a CUDA stream in managed memory, and otherwise on wgpu in host memory.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tilefold.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == TILEFOLD_OK)
#define FAILS(call, status, naming) CHECK((call) == (status) && strstr(tilefold_last_error(), naming))
#define INVALID(call, naming) FAILS(call, TILEFOLD_INVALID, naming)
#define COUNT(array) (sizeof(array) / sizeof *(array))
// An array of tensors, and its length.
#define ALL(array) array, COUNT(array)
#define AXES(...) ((const int64_t[]){__VA_ARGS__})
// A new tensor of random numbers.
#define TENSOR(name, dtype, ...) tensor(name, TILEFOLD_DTYPE_##dtype, COUNT(AXES(__VA_ARGS__)), AXES(__VA_ARGS__))
#define OPTIONS(...) (&(tilefold_options){.size = sizeof(tilefold_options), __VA_ARGS__})

extern tilefold_device *device;

_Noreturn void fail(const char *file, int line, const char *what);
// Memory that lives until the test ends.
void *allocate(size_t bytes);
tilefold_tensor tensor(const char *name, tilefold_dtype dtype, uint32_t rank, const int64_t *shape);
tilefold_tensor named(const char *name, tilefold_tensor tensor);
// Part of a tensor's memory, from element `start` on.
tilefold_tensor view(const char *name, tilefold_tensor of, int64_t start, const int64_t *shape, const int64_t *strides);
size_t elements(tilefold_tensor tensor);
// Element n, counted in row-major order. One of e4m3 is its bits.
double get(tilefold_tensor tensor, size_t n);
void set(tilefold_tensor tensor, size_t n, double value);
// The norm of the difference, over the norm of `wanted`.
double error(tilefold_tensor found, tilefold_tensor wanted);
// Runs a plan, and waits.
tilefold_status run(const tilefold_plan *plan, const tilefold_tensor *tensors, size_t count);
// Plans, runs and waits.
tilefold_status call(tilefold_operation operation, const tilefold_tensor *tensors, size_t count,
                     const tilefold_options *options);

void test_operations(void);
void test_errors(void);
