// A packed tree over boxes, kLanes children to a node, from which boxes can be removed.
//
// Leaves follow a Z-order curve within each class of size. So neighbours share a leaf wherever
// they lie and however dense they are, and a huge box does not widen the leaf of tiny ones. Nodes
// have upright bounds, and where there are slender boxes also those of slab.h.
#pragma once

#include <memory>

#include "cpu/boxes/box_block.h"
#include "cpu/boxes/radix_sort.h"
#include "cpu/boxes/slab.h"

namespace ivyolo::cpu {

// Moves bit i of a 28-bit number to bit 2i.
IVYOLO_INLINE uint64_t spread_bits(uint64_t bits) {
  bits = (bits | bits << 16) & 0x0000ffff0000ffff;
  bits = (bits | bits << 8) & 0x00ff00ff00ff00ff;
  bits = (bits | bits << 4) & 0x0f0f0f0f0f0f0f0f;
  bits = (bits | bits << 2) & 0x3333333333333333;
  return (bits | bits << 1) & 0x5555555555555555;
}

// Classes of length are a factor of 16 wide, and each has cells of twice its smallest length.
// Slender boxes lie closer than that, so they are classed by their aspect too, and each such class
// has cells 16 times finer. The curve repeats after 2^26 cells. Only speed depends on this key.
template <class T>
IVYOLO_INLINE uint64_t curve_key(const T* box) {
  const auto exponent = [](double side) { return int64_t(bit_cast<uint64_t>(side) >> 52 & 0x7ff); };
  const int64_t length = exponent(at_least(box[2], box[3]));
  const int64_t aspect = length - exponent(at_most(box[2], box[3]));
  const uint64_t size_class = length >> 2, aspect_class = clamp<int64_t>(aspect / 4, 0, 4);
  const double per_cell = bit_cast<double>((2045 - 4 * size_class + 4 * aspect_class) << 52);
  const auto cell = [per_cell](double position) {
    // The low bits of the sum are the cell; its offset keeps the origin off the curve's seams.
    return spread_bits(bit_cast<uint64_t>(position * per_cell + (0x1.8p52 + 0x1555555)) &
                       0x3ffffff);
  };
  return size_class << 55 | aspect_class << 52 | cell(box[1]) << 1 | cell(box[0]);
}

template <class T>
class BoxTree {
 public:
  // Item i is the box at source(i).
  template <class Source>
  BoxTree(int64_t count, const Source& source)
      : items_(count), slots_(count), leaves_(new BoxBlock<T>[ceil_div(count, kLanes)]) {
    const bool worth_sorting = count > 8 * kLanes;
    for (int64_t i = 0; i < count; ++i) items_[i] = {worth_sorting ? curve_key(source(i)) : 0, i};
    if (worth_sorting) sort_by_key(items_);
    for (int64_t slot = 0; slot < count; ++slot) slots_[items_[slot].index] = slot;
    for (int64_t first = 0; first < count; first += kLanes) {
      leaves_[first / kLanes].read(count - first,
                                   [&](int lane) { return source(items_[first + lane].index); });
    }
    build_nodes(ceil_div(count, kLanes));
    int64_t slender = 0;
    for (int64_t slot = 0; worth_sorting && slot < count; ++slot) slender += is_slender(box(slot));
    if (slender > kLanes) build_spreads();
  }

  int64_t slot_of(int64_t item) const { return slots_[item]; }
  IVYOLO_INLINE Box<T> box(int64_t slot) const { return leaves_[slot / kLanes][slot % kLanes]; }
  IVYOLO_INLINE bool holds(int64_t slot) const { return live_[slot / kLanes] >> slot % kLanes & 1; }

  IVYOLO_INLINE void remove(int64_t slot) {
    for (int level = 0; level <= top_; ++level, slot /= kLanes) {
      if (live_[starts_[level] + slot / kLanes] &= ~(1u << slot % kLanes)) break;
    }
  }

  // Calls visit(leaf, its first slot, the lanes to try) for each leaf that may hold a box whose IoU
  // with `box` is above `threshold`.
  template <class Visit>
  IVYOLO_INLINE void search(const Box<T>& box, T threshold, const Visit& visit) const {
    const Bounds bounds = bounds_of(box);
    // IoU is at most the ratio of the areas.
    const T ratio = std::sqrt(at_least(threshold - T(1e-4), T(0)));
    const T smallest = bounds.smallest * ratio, largest = bounds.largest / ratio;
    const bool use_slab = !spreads_.empty() && is_slender(box);
    const Slab<T> slab = use_slab ? Slab<T>(box, threshold) : Slab<T>();
    const auto live_children = [&](int level, int64_t index) {
      const int64_t block = starts_[level] + index;
      return use_slab ? live_[block] & slab.may_reach(spreads_[block]) : live_[block];
    };
    const auto children = [&](int level, int64_t index) {
      const Node& node = nodes_[starts_[level] - starts_[1] + index];
      return live_children(level, index) & lane_mask([&](int i) {
               return (node.left[i] <= bounds.right) & (node.right[i] >= bounds.left) &
                      (node.top[i] <= bounds.bottom) & (node.bottom[i] >= bounds.top) &
                      !(node.largest[i] < smallest) & !(node.smallest[i] > largest);
             });
    };
    uint32_t pending[kMostLevels];
    int64_t index = 0;
    pending[top_] = children(top_, 0);
    for (int level = top_; level <= top_;) {
      if (!pending[level]) {
        ++level, index /= kLanes;
        continue;
      }
      const int64_t child = index * kLanes + pop_lane(pending[level]);
      if (level == 1) {
        if (const uint32_t lanes = live_children(0, child)) {
          visit(leaves_[child], child * kLanes, lanes);
        }
      } else {
        --level, index = child;
        pending[level] = children(level, index);
      }
    }
  }

 private:
  static constexpr int kMostLevels = 17;

  struct Bounds {
    T left, right, top, bottom, smallest, largest;  // sizes are square roots of areas
  };

  struct alignas(64) Node {
    T left[kLanes], right[kLanes], top[kLanes], bottom[kLanes], smallest[kLanes], largest[kLanes];

    IVYOLO_INLINE void set(int i, const Bounds& b) {
      left[i] = b.left, right[i] = b.right, top[i] = b.top, bottom[i] = b.bottom;
      smallest[i] = b.smallest, largest[i] = b.largest;
    }

    IVYOLO_INLINE Bounds cover(int count) const {
      constexpr T kFar = INFINITY;
      Bounds b{kFar, -kFar, kFar, -kFar, kFar, 0};
      for (int i = 0; i < count; ++i) {
        b = {at_most(left[i], b.left),         at_least(right[i], b.right),
             at_most(top[i], b.top),           at_least(bottom[i], b.bottom),
             at_most(smallest[i], b.smallest), at_least(largest[i], b.largest)};
      }
      return b;
    }
  };

  IVYOLO_INLINE static Bounds bounds_of(const Box<T>& box) {
    const T size = std::sqrt(box.half_w) * std::sqrt(box.half_h);
    return {box.x - box.reach_x,
            box.x + box.reach_x,
            box.y - box.reach_y,
            box.y + box.reach_y,
            size,
            size};
  }

  // Level 0 is the leaves. Entry starts_[level] + i of live_ has a bit for each child of block i.
  void build_nodes(int64_t leaves) {
    starts_[0] = 0, starts_[1] = leaves;
    int64_t blocks = leaves;
    do {
      blocks = ceil_div(blocks, kLanes), ++top_;
      starts_[top_ + 1] = starts_[top_] + blocks;
    } while (blocks > 1);
    live_.resize(starts_[top_ + 1]);
    nodes_.resize(starts_[top_ + 1] - leaves);

    vectorised([&] {
      int64_t children = items_.size();
      for (int level = 0; level <= top_; ++level, children = ceil_div(children, kLanes)) {
        for (int64_t i = 0; i * kLanes < children; ++i) {
          const int count = int(at_most<int64_t>(kLanes, children - i * kLanes));
          live_[starts_[level] + i] = (1u << count) - 1;
          if (level == top_) break;
          Node leaf;
          if (level == 0)
            IVYOLO_FOR_LANES(lane, kLanes) leaf.set(lane, bounds_of(leaves_[i][lane]));
          const Node& node = level == 0 ? leaf : nodes_[starts_[level] - leaves + i];
          nodes_[starts_[level + 1] - leaves + i / kLanes].set(i % kLanes, node.cover(count));
        }
      }
    });
  }

  // Entry starts_[level] + i of spreads_ describes the children of block i, as live_ does.
  void build_spreads() {
    spreads_.resize(live_.size());
    for (int64_t slot = 0; slot < int64_t(items_.size()); ++slot) {
      spreads_[slot / kLanes].set(slot % kLanes, box(slot));
    }
    for (int level = 0; level < top_; ++level) {
      for (int64_t i = 0; starts_[level] + i < starts_[level + 1]; ++i) {
        const int64_t block = starts_[level] + i;
        spreads_[starts_[level + 1] + i / kLanes].set(i % kLanes, spreads_[block], live_[block]);
      }
    }
  }

  std::vector<Keyed> items_;  // by slot
  std::vector<int64_t> slots_;
  std::unique_ptr<BoxBlock<T>[]> leaves_;
  std::vector<Node> nodes_;
  std::vector<Spreads<T>> spreads_;
  std::vector<uint32_t> live_;
  int64_t starts_[kMostLevels + 1];
  int top_ = 0;
};

}  // namespace ivyolo::cpu
