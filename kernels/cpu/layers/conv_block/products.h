// The plan's tiles, run over a band. The convolution and the gradient of its sources are both a
// Product: the latter convolves the gradient of y with the weights transposed.

// Where one vector of a product's channels goes.
struct Target {
  char* data;
  int64_t pixel_stride;
  int lanes;
};

// Appends the targets of `channels` channels, which take up whole groups.
template <Element kElement>
void add_targets(std::vector<Target>& targets, char* data, int64_t pixel_stride, int64_t channels) {
  for (int64_t c = 0; c < ceil_div(channels, kGroup) * kGroup; c += kWidth) {
    targets.push_back({data + c * kBytes<kElement>, pixel_stride, lanes_from(c, channels)});
  }
}

// Calls body(first group, groups) for as few blocks as the registers allow, all of a similar size.
template <class Body>
IVYOLO_INLINE void for_blocks(int64_t groups, const Body& body) {
  const int64_t blocks = ceil_div(groups, Simd::kTileGroups);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = groups * block / blocks;
    body(first, int(groups * (block + 1) / blocks - first));
  }
}

// A block of one operand, whose `weights` are [groups, terms, 16] words.
IVYOLO_INLINE Block block_of(const Operand& operand, const char* weights, int groups) {
  Block block{};
  block.operands = &operand;
  block.operand_count = 1;
  block.vectors = groups * kPerGroup;
  block.weights = weights;
  block.group_stride = int64_t{operand.term_count} * kGroup * kWord;
  return block;
}

template <Element kElement>
struct Product {
  bool depthwise;
  const char* weights;
  std::vector<int32_t> terms;        // where each lies in a window
  std::vector<const char*> windows;  // of each pixel
  std::vector<int32_t> places;       // of each pixel, among those of the targets

  void add_pixel(const char* window, int64_t place) {
    windows.push_back(window);
    places.push_back(int32_t(place));
  }

  // Computes the first `count` pixels. `biases` may be null.
  void run(int64_t count, const std::vector<Target>& targets, const float* biases,
           Prefetcher& prefetcher) {
    if (count == 0) return;
    windows.resize(places.size() + kPixels, windows[0]);  // the last tile may overhang
    for_blocks(targets.size() / kPerGroup, [&](int64_t first_group, int groups) {
      Operand operand{windows.data(), terms.data(), int(terms.size())};
      const char* own_weights = weights + first_group * terms.size() * kGroup * kWord;
      const Block block = block_of(operand, own_weights, groups);
      const Target* own_targets = &targets[first_group * kPerGroup];
      const float* own_biases = biases ? biases + first_group * kGroup : nullptr;
      if (depthwise) {
        shifted_terms = terms;
        for (int32_t& term : shifted_terms) term += first_group * kGroup * kBytes<kElement>;
        operand.terms = shifted_terms.data();
      }
      with_vectors(groups, [&](auto n) {
        depthwise ? run_block<n(), true>(block, count, own_targets, own_biases, prefetcher)
                  : run_block<n(), false>(block, count, own_targets, own_biases, prefetcher);
      });
    });
  }

  std::vector<int32_t> shifted_terms = {};  // a depthwise block reads its own channels

  template <int kVectors, bool kDepthwise>
  __attribute__((noinline)) void run_block(const Block& shared, int64_t count,
                                           const Target* targets, const float* biases,
                                           Prefetcher& prefetcher) const {
    Block block = shared;  // a copy, which the stores cannot alias
    block.operand_count = 1;
    const int64_t lines = prefetcher.lines_for(terms.size() * kVectors * kPixels);
    for (int first = 0; first < count; first += kPixels) {
      prefetcher.fetch(lines);
      Sums sums;
      if constexpr (kDepthwise) {
        filter_channels<kElement, false>(shared, first, sums);
      } else {
        convolve<kElement, kVectors>(block, first, sums, 0, [](int) {});
      }
      const int32_t* place = places.data() + first;
      const int64_t pixels = count - first;
      IVYOLO_UNROLLED(v, kVectors) {
        const Target target = targets[v];
        if (biases) {
          const Vector bias = Simd::load<kFloat>(biases + v * kWidth, target.lanes);
          IVYOLO_UNROLLED(p, kPixels) sums[v][p] += bias;
        }
        IVYOLO_UNROLLED(p, kPixels) {
          if (p >= pixels) break;
          Simd::store<kElement>(target.data + place[p] * target.pixel_stride, sums[v][p],
                                target.lanes);
        }
      }
    }
  }
};

// Writes one group of a depthwise filter's weights for `taps`, as [taps, 16] floats.
void pack_depthwise(const ConvShape& shape, int64_t group, const std::vector<int>& taps,
                    float* packed) {
  for (const int tap : taps) {
    for (int64_t c = group * kGroup; c < (group + 1) * kGroup; ++c) {
      *packed++ = c < shape.outputs ? shape.weights[c * shape.weights_per_output() + tap] : 0;
    }
  }
}
