// Launching without the <<< >>> syntax, so that the tests can build this folder for the CPU.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"
#include "geometry/scalar.h"

namespace ivyolo::cuda {

constexpr int kWarp = 32;

// Every grid is one-dimensional, the only direction with room for any tensor that fits a GPU.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, Stream stream,
            Arguments... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("the input is too large for one CUDA launch");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(unsigned(threads));
  config.stream = reinterpret_cast<cudaStream_t>(stream);
  const cudaError_t status =
      cudaLaunchKernelEx(&config, kernel, static_cast<Parameters>(arguments)...);
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA launch failed: ") + cudaGetErrorString(status));
  }
}

__device__ __forceinline__ int64_t thread_index() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

// Clears the lowest set bit of `mask` and returns its position.
__device__ __forceinline__ int pop_bit(uint32_t& mask) {
  const int position = __ffs(mask) - 1;
  mask &= mask - 1;
  return position;
}

}  // namespace ivyolo::cuda
