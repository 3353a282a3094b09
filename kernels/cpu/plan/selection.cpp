// From logits to boxes: the CPU form of `select` in ivyolo/inference/engine.py and of `decode` in
// ivyolo/model/head.py.
//
//   score = sigmoid(class logit)
//   a side's distance = stride * the sum over bins i of i * softmax(its logits)[i]
#include <tuple>

#include "cpu/layers/numbers.h"
#include "cpu/plan/tasks.h"

namespace ivyolo::cpu::plan {
namespace {

int64_t past(const Level& level) {
  return level.first_anchor + int64_t{level.height} * level.width;
}

// `weights` is scratch space for 4 * bins floats.
IVYOLO_INLINE void decode(const Boxes& step, const Level& level, int64_t anchor,
                          const float* logits, float* weights, float* box) {
  const int bins = step.bins;
  for (int side = 0; side < 4 * bins; side += bins) {
    float highest = logits[side];
#pragma omp simd reduction(max : highest)
    for (int i = 0; i < bins; ++i) highest = at_least(logits[side + i], highest);
    IVYOLO_FOR_LANES(i, bins) weights[side + i] = logits[side + i] - highest;
  }
  IVYOLO_FOR_LANES(i, 4 * bins) {
    const float share = sigmoid(weights[i]);  // at most a half, so this is exp() to full precision
    weights[i] = share / (1 - share);
  }
  float sides[4];  // left, top, right, bottom
  for (int side = 0; side < 4; ++side, weights += bins) {
    float total = 0, moment = 0;
#pragma omp simd reduction(+ : total, moment)
    for (int i = 0; i < bins; ++i) total += weights[i], moment += weights[i] * i;
    sides[side] = moment / total * level.stride;
  }

  const float angle = step.rotated ? logits[4 * bins] : 0;
  const float cos = std::cos(angle), sin = std::sin(angle);
  const float x = (sides[2] - sides[0]) / 2, y = (sides[3] - sides[1]) / 2;
  const int cell = int(anchor - level.first_anchor);
  box[0] = (cell % level.width + 0.5f) * level.stride + (x * cos - y * sin);
  box[1] = (cell / level.width + 0.5f) * level.stride + (x * sin + y * cos);
  box[2] = sides[0] + sides[2];
  box[3] = sides[1] + sides[3];
  box[4] = angle;
}

}  // namespace

void Selection::find_candidates(const Candidates& step, const Call& call, const Kernels& kernels) {
  // Logits are compared with thresholds that are a little low, and then the scores exactly.
  const float* confidences = reinterpret_cast<const float*>(call.confidences);
  std::vector<float> thresholds(step.channels, std::numeric_limits<float>::infinity());
  for (int64_t label = 0; label < step.classes; ++label) {
    const double lowered = confidences[label] * (1 - 1e-5);
    if (lowered < 1) thresholds[label] = float(std::log(lowered) - std::log1p(-lowered));
  }

  const float* logits = in_arena<float>(call, step.logits);
  const int64_t size = step.anchors * step.channels;
  int64_t at = -1;
  while ((at = kernels.next_above(logits, at + 1, size, thresholds.data(), step.channels)) < size) {
    const int32_t label = int32_t(at % step.channels);
    const float score = 1 / (1 + std::exp(-logits[at]));
    if (!(score > confidences[label])) continue;
    ++outcome.candidates;
    candidates_.push_back({score, int32_t(at / step.channels), label});
    if (int64_t(candidates_.size()) / 4 > call.max_candidates) keep_best(call.max_candidates);
  }
  if (outcome.candidates > call.max_candidates) {
    keep_best(call.max_candidates);
    std::sort(candidates_.begin(), candidates_.end(), [](const Candidate& a, const Candidate& b) {
      return std::tie(a.anchor, a.label) < std::tie(b.anchor, b.label);
    });
  }
  for (const Neighbourhood& around : step.neighbourhoods) {
    list_neighbours(around, *in_arena<PixelList>(call, around.pixel_list));
  }
}

void Selection::keep_best(int64_t count) {
  std::nth_element(candidates_.begin(), candidates_.begin() + count, candidates_.end(),
                   [](const Candidate& a, const Candidate& b) {
                     return std::tie(b.score, a.anchor, a.label) <
                            std::tie(a.score, b.anchor, b.label);
                   });
  candidates_.resize(count);
}

void Selection::list_neighbours(const Neighbourhood& around, PixelList& list) const {
  const Level& level = around.level;
  const int row_words = int(ceil_div(level.width, 32));
  std::vector<uint32_t> needed(int64_t{level.height} * row_words);  // a bit for each pixel
  for (const Candidate& candidate : candidates_) {
    if (candidate.anchor < level.first_anchor || candidate.anchor >= past(level)) continue;
    const int cell = int(candidate.anchor - level.first_anchor);
    const int row = cell / level.width, column = cell % level.width;
    const int bottom = at_most(row + around.radius, level.height - 1);
    const int right = at_most(column + around.radius, level.width - 1);
    for (int y = at_least(row - around.radius, 0); y <= bottom; ++y) {
      for (int x = at_least(column - around.radius, 0); x <= right; ++x) {
        needed[y * row_words + x / 32] |= 1u << x % 32;
      }
    }
  }
  uint32_t* item = list.items();
  for (int y = 0; y < level.height; ++y) {
    for (int word = 0; word < row_words; ++word) {
      for (uint32_t bits = needed[y * row_words + word]; bits;) {
        *item++ = uint32_t(y) << 16 | (word * 32 + pop_lane(bits));
      }
    }
  }
  list.count = uint32_t(item - list.items());
}

void Selection::keep_boxes(const Boxes& step, const Call& call) {
  const int64_t count = candidates_.size();
  if (!count) return;
  std::vector<float> boxes(5 * count), scores(count), weights(4 * step.bins);
  std::vector<int64_t> labels(count), kept(at_most(count, call.max_kept));
  vectorised([&] {
    const Level* level = step.levels.data();
    for (int64_t i = 0; i < count; ++i) {
      const Candidate& candidate = candidates_[i];
      while (candidate.anchor >= past(*level)) ++level;
      const float* logits = in_arena<float>(call, step.logits) + candidate.anchor * step.channels;
      if (i + 4 < count) {  // the other threads wrote most of these
        const float* later =
            logits + (candidates_[i + 4].anchor - candidate.anchor) * step.channels;
        for (int64_t at = 0; at < step.channels; at += kGroup) __builtin_prefetch(later + at);
      }
      decode(step, *level, candidate.anchor, logits, weights.data(), &boxes[5 * i]);
      scores[i] = candidate.score;
      labels[i] = candidate.label;
    }
  });
  const double every_score = std::numeric_limits<double>::quiet_NaN();
  nms(1, Dtype::kFloat32, boxes.data(), Dtype::kFloat32, scores.data(),
      call.class_agnostic ? nullptr : labels.data(), kept.data(), &outcome.kept, 1, count,
      kept.size(), call.iou, every_score);
  for (int64_t row = 0; row < outcome.kept; ++row) {
    std::copy_n(&boxes[5 * kept[row]], 5, reinterpret_cast<float*>(call.boxes) + 5 * row);
    reinterpret_cast<float*>(call.scores)[row] = scores[kept[row]];
    reinterpret_cast<int64_t*>(call.labels)[row] = labels[kept[row]];
  }
}

}  // namespace ivyolo::cpu::plan
