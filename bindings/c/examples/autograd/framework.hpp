// A stand-in for your framework: tensors, a stream, and variables that record how to compute their gradients.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>

inline void check(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

inline cudaStream_t stream() {
    static cudaStream_t own = [] {
        check(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking));
        return own;
    }();
    return own;
}

// It is freed in the stream's order, so it may be dropped while work on it is pending.
inline std::shared_ptr<void> allocate(size_t bytes) {
    void *data = nullptr;
    if (bytes > 0) check(cudaMallocAsync(&data, bytes, stream()));
    return {data, [](void *owned) { owned ? cudaFreeAsync(owned, stream()) : cudaSuccess; }};
}

inline void copy(void *to, const void *from, size_t bytes) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
    check(cudaStreamSynchronize(stream()));
}
#else
inline std::shared_ptr<void> allocate(size_t bytes) {
    return {operator new(bytes), [](void *data) { operator delete(data); }};
}

inline void copy(void *to, const void *from, size_t bytes) { std::memcpy(to, from, bytes); }
#endif

enum class DType { Bf16, F32 };

// Contiguous memory, which copies of the tensor share.
struct Tensor {
    DType dtype = DType::Bf16;
    std::vector<int64_t> shape;
    std::shared_ptr<void> data;

    size_t size() const { return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies<>()); }

    static Tensor empty(DType dtype, std::vector<int64_t> shape) {
        Tensor tensor{dtype, std::move(shape), nullptr};
        tensor.data = allocate(tensor.size() * (dtype == DType::Bf16 ? 2 : 4));
        return tensor;
    }

    static Tensor bf16(std::vector<int64_t> shape, const std::function<float()> &next) {
        Tensor tensor = empty(DType::Bf16, std::move(shape));
        std::vector<uint16_t> halves(tensor.size());
        for (uint16_t &half : halves) {
            float value = next();
            uint32_t bits;
            std::memcpy(&bits, &value, 4);
            half = bits >> 16;
        }
        copy(tensor.data.get(), halves.data(), 2 * halves.size());
        return tensor;
    }

    // The elements of a bf16 tensor.
    std::vector<double> values() const {
        std::vector<uint16_t> halves(size());
        copy(halves.data(), data.get(), 2 * halves.size());
        std::vector<double> values;
        for (uint32_t bits : halves) {
            float value;
            bits <<= 16;
            std::memcpy(&value, &bits, 4);
            values.push_back(value);
        }
        return values;
    }
};

// A tensor in the graph. `backward` takes its gradient, and passes gradients on to whatever it was computed from.
struct Variable {
    Tensor value;
    std::function<void(const Tensor &)> backward;
};
