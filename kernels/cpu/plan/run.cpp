// Runs a plan's steps on a team of threads.
//
// Each thread owns an even share of a step's tasks, so it keeps to the same part of the image, and
// to its own cache, from layer to layer. Having finished its share, it helps its neighbours. A step
// ends when its tasks are done, whether or not every thread has taken part.
#include <chrono>
#include <ctime>
#include <thread>

#include "cpu/plan/tasks.h"

namespace ivyolo::cpu::plan {

SiluPieces::SiluPieces() {
  const auto silu = [](double t) { return t / 2 / (1 + std::exp(-t / 2)); };
  for (int i = -14; i <= 14; ++i) {
    // The chord's slope, through the piece's mean value (by Simpson's rule), so there is no bias.
    const double low = silu(i - 0.5), high = silu(i + 0.5), mean = (low + 4 * silu(i) + high) / 6;
    slopes[i & 31] = float(high - low);
    offsets[i & 31] = float(mean - (high - low) * i);
  }
  slopes[15] = 0.5f;  // z itself on the right, and 0 on the left
}

const SiluPieces kSiluPieces;

Workspace::Workspace(int sources, int term_count) {
  thread_local std::vector<const char*> address_storage;
  thread_local std::vector<int32_t> term_storage;
  address_storage.resize(at_least<size_t>(address_storage.size(), (2 + sources) * kMaxChunk));
  term_storage.resize(at_least<size_t>(term_storage.size(), term_count));
  addresses = address_storage.data();
  terms = term_storage.data();
}

#ifndef __x86_64__
bool supports(Element) { return false; }
Outcome run(const std::vector<Step>&, const Call&, int) { return {}; }
#else

bool supports(Element element) {
  const Isa isa = active_isa;
  if (isa == Isa::kBaseline) return false;
  if (element == Element::kFloat32) return true;
  if (isa == Isa::kAvx512) {
    return element == Element::kUint8 ? __builtin_cpu_supports("avx512vnni")
                                      : __builtin_cpu_supports("avx512bf16");
  }
#ifdef IVYOLO_HAS_AVX_VNNI
  unsigned features, ebx, ecx, edx;
  return element == Element::kUint8 && __get_cpuid_count(7, 1, &features, &ebx, &ecx, &edx) &&
         (features & bit_AVXVNNI);
#else
  return false;
#endif
}

namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kTaskWork = 48'000;       // multiply-add instructions in a task: about 6 us
constexpr int kFinishWork = 12;             // what activation and storing cost, in the same unit
constexpr int64_t kLargeWeights = 1 << 18;  // bytes
constexpr int kInputRows = 16;              // in a task
constexpr int kNeighboursHelped = 4;

// Fills the halo beside rows [first, last), and that above or below if they touch it.
void fill_halo(const Destination& out, int first, int last, const Call& call) {
  const int64_t row_stride = out.view.row_stride, pixel_stride = out.view.pixel_stride;
  if (!out.halo || first == last) return;
  char* origin = in_arena(call, out.view.offset);
  const auto fill = [&](int64_t begin, int64_t end) {
    std::fill((uint32_t*)(origin + begin), (uint32_t*)(origin + end), out.halo_fill);
  };
  if (first == 0) fill(-out.halo * (row_stride + pixel_stride), 0);
  for (int row = first; row < last; ++row) {
    fill(row * row_stride + out.width * pixel_stride, (row + 1) * row_stride);
  }
  if (last == out.height) fill(last * row_stride, (last + out.halo) * row_stride);
}

// How a filter is cut into tasks: chunks of pixels by blocks of channel groups.
class FilterTasks {
 public:
  FilterTasks(const Filter& step, const Call& call, const Kernels& kernels, int team)
      : step_(step), call_(call), kernels_(kernels) {
    pixels_ = step.pixel_list ? in_arena<PixelList>(call, *step.pixel_list)->count
                              : int64_t{step.out.height} * step.out.width;
    int64_t terms = 0;
    for (const View& view : step.sources) {
      const int per_tap = step.kind == FilterKind::kConvolution ? view.words : 2;
      terms += step.kernel_size * step.kernel_size * per_tap;
    }
    blocks_ = int(ceil_div(step.groups, kernels.tile_groups));
    // Large weights are read by one thread each, and small ones by all.
    by_block_ = terms * step.groups * kGroup * kWord >= kLargeWeights && blocks_ % team == 0;

    const int tile = kernels.tile_pixels;
    const int64_t tile_work = tile * (terms + kFinishWork) * ceil_div(step.groups, blocks_);
    tiles_ = ceil_div(pixels_, tile);
    chunks_ = ceil_div(tiles_, clamp<int64_t>(kTaskWork / tile_work, 4, kMaxChunk / tile));
    chunks_ = at_most(ceil_div(chunks_, team) * team, tiles_);
  }

  int64_t count() const { return chunks_ * blocks_; }

  void operator()(int64_t index) const {
    const int64_t chunk = by_block_ ? index % chunks_ : index / blocks_;
    const int block = int(by_block_ ? index / chunks_ : index % blocks_);
    FilterTask task;
    task.first_pixel = tiles_ * chunk / chunks_ * kernels_.tile_pixels;
    const int64_t end = tiles_ * (chunk + 1) / chunks_ * kernels_.tile_pixels;
    task.pixels = int(at_most(end, pixels_) - task.first_pixel);
    task.first_group = step_.groups * block / blocks_;
    task.groups = step_.groups * (block + 1) / blocks_ - task.first_group;
    kernels_.filter(step_, task, call_);
    if (block == 0) {
      const int64_t height = step_.out.height;
      fill_halo(step_.out, height * chunk / chunks_, height * (chunk + 1) / chunks_, call_);
    }
  }

 private:
  const Filter& step_;
  const Call& call_;
  const Kernels& kernels_;
  int64_t pixels_, tiles_, chunks_;
  int blocks_;
  bool by_block_;
};

struct alignas(64) Counter {
  std::atomic<int64_t> value{0};
};

// One thread's part in a run. `counters` has, for each step, the tasks that are done and then the
// tasks that have been taken from each thread's share.
class Worker {
 public:
  Worker(const Call& call, Selection& selection, Counter* counters, int member, int team)
      : call_(call),
        kernels_(active_isa == Isa::kAvx512 ? kAvx512Kernels : kAvx2Kernels),
        selection_(selection),
        counters_(counters),
        member_(member),
        team_(team) {}

  void operator()(const Input& step) {
    share(ceil_div(step.out.height, kInputRows), [&](int64_t task) {
      const int first = int(task * kInputRows), last = at_most(first + kInputRows, step.out.height);
      for (int row = first; row < last; ++row) kernels_.input_row(step, row, call_);
      fill_halo(step.out, first, last, call_);
    });
  }

  void operator()(const Filter& step) {
    const FilterTasks tasks(step, call_, kernels_, team_);
    share(tasks.count(), tasks);
  }

  void operator()(const Attention& step) {
    share(1, [&](int64_t) {
      shuffle_attention(1, Dtype::kFloat32, in_arena(call_, step.x), step.parameters,
                        in_arena(call_, step.out), 1, step.channels, step.pixels, true, step.width,
                        step.eps);
    });
  }

  void operator()(const Candidates& step) {
    share(1, [&](int64_t) { selection_.find_candidates(step, call_, kernels_); });
  }

  void operator()(const Boxes& step) {
    share(1, [&](int64_t) { selection_.keep_boxes(step, call_); });
  }

 private:
  template <class Task>
  void share(int64_t tasks, const Task& task) {
    std::atomic<int64_t>& done = counters_[0].value;
    int64_t mine = 0;
    for (int step = 0; step < at_most(team_, 1 + kNeighboursHelped); ++step) {
      const int owner = (member_ + step) % team_;
      const int64_t first = tasks * owner / team_, size = tasks * (owner + 1) / team_ - first;
      std::atomic<int64_t>& taken = counters_[1 + owner].value;
      while (taken.load(std::memory_order_relaxed) < size) {
        const int64_t index = taken.fetch_add(1, std::memory_order_relaxed);
        if (index >= size) break;
        task(first + index);
        ++mine;
      }
    }
    if (mine) done.fetch_add(mine, std::memory_order_release);
    while (done.load(std::memory_order_acquire) < tasks) _mm_pause();
    counters_ += 1 + team_;
  }

  const Call& call_;
  const Kernels& kernels_;
  Selection& selection_;
  Counter* counters_;
  const int member_, team_;
};

double thread_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

}  // namespace

Outcome run(const std::vector<Step>& steps, const Call& call, int threads) {
  std::vector<Counter> counters(steps.size() * (1 + threads));
  Selection selection;
  std::atomic<int> interrupted{0};
  const Clock::time_point start = Clock::now();
  const auto work = [&](int member, int team) {
    const double used_before = thread_seconds();
    const unsigned control = _mm_getcsr();
    _mm_setcsr(control | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);  // subnormals are slow
    Worker worker(call, selection, counters.data(), member, team);
    for (const Step& step : steps) std::visit(worker, step);
    _mm_setcsr(control);
    const double passed = std::chrono::duration<double>(Clock::now() - start).count();
    const double lost = passed - (thread_seconds() - used_before);
    interrupted += lost > at_least(0.25 * passed, 0.5e-3);
  };
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num(), omp_get_num_threads());
#else
  work(0, 1);
#endif
  selection.outcome.interrupted_threads = interrupted;
  return selection.outcome;
}

#endif

}  // namespace ivyolo::cpu::plan
