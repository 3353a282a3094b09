// Greedy NMS with no N x N mask and no trip to the host:
//
//   box i is kept unless a kept box j with a better score and the same label has IoU(j, i) > t.
//
// Candidates are taken in score order, in spans of 2,048. One block per image decides a span, in
// chunks of 256. Then the whole GPU suppresses the later candidates that the span's survivors
// overlap. Within a launch no two blocks touch the same memory, except to read it.
#pragma once

#include "cuda/launch.cuh"
#include "geometry/iou.h"

namespace ivyolo::cuda {

constexpr int kChunk = 256;  // candidates, one to a thread
constexpr int kChunkWarps = kChunk / kWarp;
constexpr int64_t kSpan = 8 * kChunk;

template <class T>
struct alignas(8) Candidate {
  Box<T> box;
  int32_t alive;
  int64_t label;
};

// The whole batch's state. Survivors are packed at the front of their span as it is decided.
template <class T>
struct Nms {
  Candidate<T>* ranked;     // [batch, count]
  int64_t* span_survivors;  // [batch], of the latest span
  const int64_t *order, *candidate_counts;
  int64_t *kept, *counts;
  int64_t count, limit;
  T threshold;

  __device__ int64_t candidates_of(int64_t image) const {
    return candidate_counts ? candidate_counts[image] : count;
  }
};

// `blocks` blocks to an image, enough for its candidates and for its row of `kept`.
template <class T>
__global__ void __launch_bounds__(kChunk)
    nms_gather_kernel(Nms<T> nms, const T* boxes, const int64_t* labels, uint32_t blocks) {
  const int64_t image = blockIdx.x / blocks;
  const int64_t rank = int64_t(blockIdx.x % blocks) * kChunk + threadIdx.x;
  if (rank == 0) nms.counts[image] = 0;
  if (rank < nms.limit) nms.kept[image * nms.limit + rank] = -1;
  if (rank >= nms.candidates_of(image)) return;
  const int64_t source = image * nms.count + nms.order[image * nms.count + rank];
  nms.ranked[image * nms.count + rank] = {read_box<T>(boxes + source * kBoxFields), 1,
                                          labels ? labels[source] : 0};
}

// Which of `eligible`, a mask over up to kWarp better candidates, would suppress `candidate`. The
// cheap test runs first on all of them, to keep the warp together.
template <class T>
__device__ __forceinline__ uint32_t suppressors(const Candidate<T>* better, int size,
                                                uint32_t eligible, const Candidate<T>& candidate,
                                                T threshold) {
  uint32_t near = 0, suppressing = 0;
#pragma unroll 4
  for (int i = 0; i < size; ++i) {
    near |=
        uint32_t((better[i].label == candidate.label) & may_overlap(better[i].box, candidate.box))
        << i;
  }
  for (near &= eligible; near;) {
    const int i = pop_bit(near);
    if (may_exceed(better[i].box, candidate.box, threshold) &&
        iou(better[i].box, candidate.box) > threshold) {
      suppressing |= 1u << i;
    }
  }
  return suppressing;
}

// Clears candidate.alive if one of `survivors` suppresses it. The whole block calls this together.
template <class T>
__device__ __forceinline__ void test_against_survivors(const Candidate<T>* survivors, int count,
                                                       Candidate<T>* tile, Candidate<T>& candidate,
                                                       T threshold) {
  for (int first = 0; first < count; first += kChunk) {
    const int size = at_most(count - first, int{kChunk});
    if (int(threadIdx.x) < size) tile[threadIdx.x] = survivors[first + threadIdx.x];
    __syncthreads();
    for (int i = 0; i < size && candidate.alive; i += kWarp) {
      candidate.alive =
          !suppressors(tile + i, at_most(size - i, int{kWarp}), ~0u, candidate, threshold);
    }
    __syncthreads();
  }
}

template <class T>
__global__ void __launch_bounds__(kChunk, 1) nms_span_kernel(Nms<T> nms, int64_t span) {
  __shared__ Candidate<T> tile[kChunk];
  // For each candidate, a bit for each better one of the chunk that would suppress it.
  __shared__ uint32_t suppressed_by[kChunkWarps][kChunk];
  __shared__ uint32_t undecided_bits[kChunkWarps], kept_bits[kChunkWarps];
  const int64_t image = blockIdx.x, earlier = nms.counts[image];
  const int thread = threadIdx.x, warp = thread / kWarp, lane = thread % kWarp;
  const uint32_t lower_lanes = (1u << lane) - 1;
  const int size = int(clamp<int64_t>(nms.candidates_of(image) - span, 0, kSpan));
  Candidate<T>* ranked = nms.ranked + image * nms.count + span;

  int survivors = 0;
  for (int first = 0; first < size && earlier + survivors < nms.limit; first += kChunk) {
    Candidate<T> candidate{};
    if (first + thread < size) candidate = ranked[first + thread];
    test_against_survivors(ranked, survivors, tile, candidate, nms.threshold);

    // Shares each candidate's state with the block, and tells whether any is still undecided.
    bool undecided = candidate.alive, kept = false;
    const auto publish = [&] {
      const uint32_t undecided_lanes = __ballot_sync(~0u, undecided),
                     kept_lanes = __ballot_sync(~0u, kept);
      if (lane == 0) undecided_bits[warp] = undecided_lanes, kept_bits[warp] = kept_lanes;
      return __syncthreads_or(undecided);
    };
    tile[thread] = candidate;
    bool any_undecided = publish();
    for (int w = 0; w <= warp && undecided; ++w) {
      const uint32_t eligible = undecided_bits[w] & (w == warp ? lower_lanes : ~0u);
      suppressed_by[w][thread] =
          suppressors(tile + w * kWarp, kWarp, eligible, candidate, nms.threshold);
    }

    // A candidate is dropped once a better one that overlaps it is kept, and is kept once all such
    // are dropped. An ordinary scene takes a few rounds, and a chain of boxes one for each link.
    while (any_undecided) {
      uint32_t beaten = 0, waiting = 0;
      for (int w = 0; w <= warp && undecided; ++w) {
        beaten |= suppressed_by[w][thread] & kept_bits[w];
        waiting |= suppressed_by[w][thread] & undecided_bits[w];
      }
      if (undecided) kept = !beaten && !waiting, undecided = !beaten && waiting;
      __syncthreads();
      any_undecided = publish();
    }

    int place = survivors + __popc(kept_bits[warp] & lower_lanes);
    for (int w = 0; w < kChunkWarps; ++w) {
      if (w < warp) place += __popc(kept_bits[w]);
      survivors += __popc(kept_bits[w]);
    }
    if (kept && earlier + place < nms.limit) {
      ranked[place] = candidate;
      nms.kept[image * nms.limit + earlier + place] =
          nms.order[image * nms.count + span + first + thread];
    }
    __syncthreads();
  }
  if (thread == 0 && size > 0 && earlier < nms.limit) {  // so all have read `earlier` by now
    nms.counts[image] = at_most(earlier + survivors, nms.limit);
    nms.span_survivors[image] = survivors;
  }
}

// `blocks` blocks to an image, enough for the candidates that follow the span.
template <class T>
__global__ void __launch_bounds__(kChunk, 1)
    nms_suppress_later_kernel(Nms<T> nms, int64_t span, uint32_t blocks) {
  __shared__ Candidate<T> tile[kChunk];
  const int64_t image = blockIdx.x / blocks, end = nms.candidates_of(image);
  const int64_t first = span + kSpan + int64_t(blockIdx.x % blocks) * kChunk;
  if (first >= end || nms.counts[image] == nms.limit) return;

  Candidate<T>* ranked = nms.ranked + image * nms.count;
  const int64_t rank = first + threadIdx.x;
  Candidate<T> candidate{};
  if (rank < end) candidate = ranked[rank];
  test_against_survivors(ranked + span, int(nms.span_survivors[image]), tile, candidate,
                         nms.threshold);
  if (rank < end) ranked[rank].alive = candidate.alive;
}

}  // namespace ivyolo::cuda
