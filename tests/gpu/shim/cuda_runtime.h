// As much of CUDA as kernels/cuda uses, on the CPU: a thread for each CUDA thread, one block at a
// time. The sanitizers then see a missing barrier as a race. They cannot see races between blocks.
#pragma once

#include <atomic>
#include <barrier>
#include <cstdint>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline thread_local dim3 threadIdx, blockIdx, blockDim;

namespace shim {

// Threads that meet at a barrier, and may show each other a word there.
class Group {
 public:
  explicit Group(unsigned size) : barrier_(size), words_(2 * size) {}
  void meet() { barrier_.arrive_and_wait(); }

  // Successive exchanges alternate between two sets of words, so that one meeting is enough.
  const uint32_t* exchange(unsigned member, uint32_t word, unsigned& turn) {
    uint32_t* words = &words_[turn++ % 2 * words_.size() / 2];
    words[member] = word;
    meet();
    return words;
  }

 private:
  std::barrier<> barrier_;
  std::vector<uint32_t> words_;
};

inline thread_local Group *block, *warp;
inline thread_local unsigned block_turn, warp_turn;

}  // namespace shim

inline void __syncthreads() { shim::block->meet(); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int atomicOr(int* address, int bits) {
  return std::atomic_ref(*address).fetch_or(bits, std::memory_order_relaxed);
}

inline int __syncthreads_or(int predicate) {
  const uint32_t* words = shim::block->exchange(threadIdx.x, predicate != 0, shim::block_turn);
  int any = 0;
  for (unsigned i = 0; i < blockDim.x; ++i) any |= words[i];
  return any;
}

inline uint32_t __ballot_sync(uint32_t, int predicate) {
  const uint32_t* words = shim::warp->exchange(threadIdx.x % 32, predicate != 0, shim::warp_turn);
  uint32_t votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= words[lane] << lane;
  return votes;
}

template <class T>
T __shfl_sync(uint32_t, T value, int lane) {
  static_assert(sizeof(T) == 4);
  uint32_t word;
  memcpy(&word, &value, 4);
  memcpy(&value, shim::warp->exchange(threadIdx.x % 32, word, shim::warp_turn) + lane, 4);
  return value;
}

template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               std::type_identity_t<Parameters>... arguments) {
  const unsigned size = config->blockDim.x, blocks = config->gridDim.x;
  if (size < 1 || size > 1024 || blocks < 1) return cudaErrorInvalidConfiguration;
  shim::Group block(size), between_blocks(size);
  std::deque<shim::Group> warps;
  for (unsigned first = 0; first < size; first += 32) warps.emplace_back(32);
  std::vector<std::thread> threads;
  for (unsigned thread = 0; thread < size; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx = thread, blockDim = size;
      shim::block = &block, shim::warp = &warps[thread / 32];
      for (unsigned index = blocks; index-- > 0;) {  // backwards: no order may be relied on
        blockIdx = index;
        kernel(arguments...);
        between_blocks.meet();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return cudaSuccess;
}
