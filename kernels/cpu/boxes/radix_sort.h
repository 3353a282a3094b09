// A stable sort of indices by 64-bit keys, in linear time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace ivyolo::cpu {

struct Keyed {
  uint64_t key;
  int64_t index;
};

// Equal keys come out by rising index, provided that they went in so.
inline void sort_by_key(std::vector<Keyed>& items) {
  if (items.size() < 64) {
    return std::sort(items.begin(), items.end(), [](const Keyed& a, const Keyed& b) {
      return a.key != b.key ? a.key < b.key : a.index < b.index;
    });
  }
  uint64_t varying = 0;  // only bits that differ somewhere are worth a pass
  for (const Keyed& item : items) varying |= item.key ^ items[0].key;
  const int bits = items.size() < 2048 ? 8 : 11;
  const uint64_t digit = (uint64_t{1} << bits) - 1;
  std::vector<Keyed> sorted(varying ? items.size() : 0);
  size_t starts[2048];
  while (varying) {
    const int shift = __builtin_ctzll(varying);
    varying &= ~(digit << shift);
    std::fill_n(starts, digit + 1, 0);
    for (const Keyed& item : items) ++starts[item.key >> shift & digit];
    for (size_t i = 0, total = 0; i <= digit; ++i) total += std::exchange(starts[i], total);
    for (const Keyed& item : items) sorted[starts[item.key >> shift & digit]++] = item;
    items.swap(sorted);
  }
}

}  // namespace ivyolo::cpu
