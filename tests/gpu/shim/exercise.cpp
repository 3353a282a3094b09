// Runs every CUDA kernel on exactly sized heap arrays, for the sanitizers to watch, and checks the
// results against plain loops over the same geometry.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "cuda/kernels.h"
#include "geometry/iou.h"

using namespace ivyolo;
using Floats = std::vector<float>;
using Indices = std::vector<int64_t>;

constexpr cuda::Stream kStream = 0;

static void expect(bool holds, const char* what) {
  if (!holds) std::printf("wrong: %s\n", what), std::exit(1);
}

static Floats scene(int64_t count, float side) {
  static std::mt19937 engine(0);
  const auto unit = [] { return std::uniform_real_distribution<float>()(engine); };
  Floats boxes;
  for (int64_t i = 0; i < count; ++i) {
    boxes.insert(boxes.end(),
                 {side * unit(), side * unit(), 8 + 8 * unit(), 8 + 8 * unit(), unit()});
  }
  return boxes;
}

static float plain_iou(const Floats& a, int64_t i, const Floats& b, int64_t j) {
  return iou(read_box<float>(&a[5 * i]), read_box<float>(&b[5 * j]));
}

static void overlaps() {
  const int64_t rows = 37, columns = 131;
  const Floats a = scene(2 * rows, 40), b = scene(2 * columns, 40);
  Floats matrix(2 * rows * columns);
  cuda::box_iou(kStream, Dtype::kFloat32, a.data(), b.data(), matrix.data(), 2, rows, columns);
  for (int64_t i = 0; i < 2 * rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      expect(matrix[i * columns + j] == plain_iou(a, i, b, i / rows * columns + j), "matrix");
    }
  }
  Floats paired(2 * rows), grad_a(a.size()), grad_b(a.size());
  cuda::paired_box_iou(kStream, Dtype::kFloat32, a.data(), b.data(), paired.data(), 2 * rows);
  cuda::paired_box_iou_backward(kStream, Dtype::kFloat32, paired.data(), a.data(), b.data(),
                                grad_a.data(), grad_b.data(), 2 * rows);
  for (int64_t i = 0; i < 2 * rows; ++i) {
    expect(paired[i] == plain_iou(a, i, b, i), "paired");
    expect(std::fabs(grad_a[5 * i] + grad_b[5 * i]) < 1e-6, "moving both boxes changes nothing");
  }
}

static void suppression(int64_t count, float side, int64_t limit) {
  const Floats boxes = scene(2 * count, side);
  const Indices candidates{count, count / 8};
  Indices order(2 * count), kept(2 * limit), counts(2);
  for (int64_t i = 0; i < 2 * count; ++i) order[i] = i % count;
  Indices workspace(cuda::nms_workspace_bytes(Dtype::kFloat32, 2, count) / 8);
  cuda::nms(kStream, Dtype::kFloat32, boxes.data(), order.data(), candidates.data(), nullptr,
            workspace.data(), kept.data(), counts.data(), 2, count, limit, 0.3);
  for (int64_t image = 0; image < 2; ++image) {
    Indices greedy;
    for (int64_t i = 0; i < candidates[image] && int64_t(greedy.size()) < limit; ++i) {
      const auto beats = [&](int64_t k) {
        return plain_iou(boxes, image * count + k, boxes, image * count + i) > 0.3f;
      };
      if (std::none_of(greedy.begin(), greedy.end(), beats)) greedy.push_back(i);
    }
    expect(counts[image] == int64_t(greedy.size()), "count");
    greedy.resize(limit, -1);
    expect(std::equal(greedy.begin(), greedy.end(), kept.begin() + image * limit), "kept");
  }
}

static void picks() {
  const int64_t anchors = 64 + 16, targets = 5, top_k = 3;
  const Floats predicted = scene(anchors, 32), wanted = scene(targets, 32), scores(anchors, 0.5f);
  const Indices labels{0, -1, 0, -1, 7};
  Indices chosen(targets * top_k);
  Floats ious(chosen.size()), alignments(chosen.size());
  std::vector<int32_t> ignored(anchors);
  cuda::pick_anchors(kStream, {.scores = scores.data(),
                               .boxes = predicted.data(),
                               .targets = wanted.data(),
                               .labels = labels.data(),
                               .anchors = chosen.data(),
                               .ious = ious.data(),
                               .alignments = alignments.data(),
                               .ignored = ignored.data(),
                               .batch = 1,
                               .anchor_count = anchors,
                               .classes = 1,
                               .target_count = targets,
                               .top_k = top_k,
                               .grid = {.height = 32, .width = 32, .first_stride = 4, .levels = 2},
                               .min_side = 8});
  for (size_t i = 0; i < chosen.size(); ++i) {
    expect(ious[i] == (chosen[i] < 0 ? 0 : plain_iou(wanted, i / top_k, predicted, chosen[i])),
           "pick");
  }
  expect(std::accumulate(ignored.begin(), ignored.end(), 0) > 0, "ignored");
}

int main() {
  cuda::probe(kStream);
  overlaps();
  suppression(2400, 150, 2400);  // over one span of 2,048, with over 256 survivors
  suppression(300, 200, 40);
  picks();
  std::puts("right");
}
