// Greedy NMS:
//
//   box i is kept unless a kept box j with a better score and the same label has IoU(j, i) > t.
//
// Each class's candidates go into a tree. The best one left is kept and removes those that it
// overlaps, so a box is compared only with neighbours that are still undecided.
#include "cpu/boxes/box_tree.h"

namespace ivyolo::cpu {
namespace {

// Keys that rise as the score falls. NaN counts as minus infinity, and -0 as 0.
template <class T>
uint64_t score_key(T score) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  const Bits bits = bit_cast<Bits>(at_least(score, -T(INFINITY)) + T(0));
  return bits >> (8 * sizeof(T) - 1) ? bits : bits ^ (Bits(-1) >> 1);
}

template <class T>
std::vector<Keyed> rank_candidates(const T* scores, int64_t count, double threshold) {
  std::vector<Keyed> ranked;
  if (std::isnan(threshold)) ranked.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    if (std::isnan(threshold) || scores[i] > T(threshold))
      ranked.push_back({score_key(scores[i]), i});
  }
  sort_by_key(ranked);
  return ranked;
}

// Removes from the tree whatever `box` suppresses.
template <class T>
IVYOLO_INLINE void suppress(BoxTree<T>& tree, const Box<T>& box, T threshold, BoxBlock<T>& queue) {
  constexpr int kWorthAllLanes = 6;
  int64_t queued_slots[kLanes];
  int queued = 0;
  T values[kLanes];
  const auto flush = [&] {
    iou_with_block(box, queue, values);
    for (int i = 0; i < queued; ++i) {
      if (values[i] > threshold) tree.remove(queued_slots[i]);
    }
    queued = 0;
  };
  tree.search(box, threshold, [&](const BoxBlock<T>& leaf, int64_t first_slot, uint32_t lanes) {
    uint32_t near = lanes & lane_mask([&](int i) { return may_exceed(box, leaf[i], threshold); });
    if (__builtin_popcount(near) >= kWorthAllLanes) {
      iou_with_block(box, leaf, values);
      near &= lane_mask([&](int i) { return values[i] > threshold; });
      while (near) tree.remove(first_slot + pop_lane(near));
    }
    while (near) {
      const int lane = pop_lane(near);
      queue.set(queued, leaf[lane]);
      queued_slots[queued] = first_slot + lane;
      if (++queued == kLanes) flush();
    }
  });
  if (queued) flush();
}

// Marks, by rank, at most `limit` survivors among `members`, whose indices are rising ranks.
template <class T>
void nms_in_class(const T* boxes, const Keyed* ranked, const Keyed* members, int64_t count,
                  int64_t limit, T threshold, char* survives) {
  if (count == 1) {
    survives[members[0].index] = true;
    return;
  }
  BoxTree<T> tree(count,
                  [&](int64_t i) { return boxes + ranked[members[i].index].index * kBoxFields; });
  vectorised([&] {
    BoxBlock<T> queue{};
    for (int64_t i = 0, kept = 0; i < count && kept < limit; ++i) {
      const int64_t slot = tree.slot_of(i);
      if (!tree.holds(slot)) continue;
      tree.remove(slot);
      survives[members[i].index] = true, ++kept;
      const Box<T> box = tree.box(slot);
      if (!is_empty(box) && threshold < 1) suppress(tree, box, threshold, queue);
    }
  });
}

template <class T>
int64_t nms_in_image(const T* boxes, const std::vector<Keyed>& ranked, const int64_t* labels,
                     int64_t limit, T threshold, int64_t* kept) {
  const int64_t count = ranked.size();
  std::vector<Keyed> by_class(count);
  for (int64_t rank = 0; rank < count; ++rank) {
    by_class[rank] = {labels ? uint64_t(labels[ranked[rank].index]) : 0, rank};
  }
  if (labels) sort_by_key(by_class);

  std::vector<char> survives(count);
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    while (end < count && by_class[end].key == by_class[begin].key) ++end;
    nms_in_class(boxes, ranked.data(), &by_class[begin], end - begin, limit, threshold,
                 survives.data());
  }
  int64_t size = 0;
  for (int64_t rank = 0; rank < count && size < limit; ++rank) {
    if (survives[rank]) kept[size++] = ranked[rank].index;
  }
  return size;
}

}  // namespace

void nms(int threads, Dtype dtype, const void* boxes, Dtype score_dtype, const void* scores,
         const int64_t* labels, int64_t* kept, int64_t* counts, int64_t batch, int64_t count,
         int64_t limit, double iou_threshold, double score_threshold) {
  parallel_for(threads, batch, 64 * batch * count, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      std::vector<Keyed> ranked;
      with_box_type(score_dtype, [&](auto type) {
        const auto* image_scores = static_cast<const decltype(type)*>(scores) + image * count;
        ranked = rank_candidates(image_scores, count, score_threshold);
      });
      int64_t* image_kept = kept + image * limit;
      with_box_type(dtype, [&](auto type) {
        using T = decltype(type);
        counts[image] = nms_in_image(static_cast<const T*>(boxes) + image * count * kBoxFields,
                                     ranked, labels ? labels + image * count : nullptr, limit,
                                     T(iou_threshold), image_kept);
      });
      std::fill(image_kept + counts[image], image_kept + limit, -1);
    }
  });
}

}  // namespace ivyolo::cpu
