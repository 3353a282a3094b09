// The gradient of the sources: the gradient of y, convolved with the weights transposed.
//
// With a stride s, the sources' pixels fall into s * s phases by their coordinates modulo s. Each
// phase is reached by some of the taps only, and is a product of its own.

// A band of the gradient of y, for each of its images. It never reaches memory as a whole.
template <Element kElement>
class StagedGradient {
 public:
  const int64_t halo, pixel_bytes, row_bytes, image_bytes;

  StagedGradient(const ConvShape& shape, int64_t band_rows, bool needs_halo)
      : halo(needs_halo ? ceil_div(shape.padding, shape.stride) : 0),
        pixel_bytes(shape.groups * kGroup * kBytes<kElement>),
        row_bytes(ceil_div((shape.out_width + 2 * halo) * pixel_bytes, 64) * 64),
        image_bytes((band_rows + 2 * halo) * row_bytes),
        shape_(shape),
        data_(kPerWord<kElement> * image_bytes) {
    memset(data_, 0, kPerWord<kElement> * image_bytes);
  }

  char* at(int64_t image, int64_t row, int64_t column) const {
    return data_ + image * image_bytes + (row + halo) * row_bytes + (column + halo) * pixel_bytes;
  }

  void compute(const Band& band, const BatchNorm<kElement>& norm, const Maps& grad) {
    // The rows round the border with the band above have been computed already.
    const bool continues = last_.image == band.image && last_.top + last_.rows == band.top;
    for (int64_t i = 0; i < kPerWord<kElement>; ++i) {
      if (continues) {
        memmove(at(i, -halo, -halo), at(i, last_.rows - halo, -halo), 2 * halo * row_bytes);
      }
      for (int64_t row = continues ? halo : -halo; row < band.even_rows() + halo; ++row) {
        const int64_t y = band.top + row, image = band.image + i, pixel = y * shape_.out_width;
        if (i < band.images && 0 <= y && y < shape_.out_height) {
          norm.write_gradient({shape_.convolved, image, pixel}, {grad, image, pixel},
                              {at(i, row, 0), pixel_bytes}, shape_.out_width);
        } else {
          memset(at(i, row, -halo), 0, row_bytes);
        }
      }
    }
    last_ = band;
  }

  void announce(const Band& band, const Maps& grad, Prefetcher& prefetcher) const {
    const int64_t top = band.top ? band.top + halo : 0, bottom = band.top + band.rows + halo;
    for (int64_t image = band.image; image < band.image + band.images; ++image) {
      prefetcher.add(grad, image, top, bottom, shape_.out_height, shape_.out_width);
      if (!shape_.scale) continue;
      prefetcher.add(shape_.convolved, image, top, bottom, shape_.out_height, shape_.out_width);
    }
  }

 private:
  const ConvShape& shape_;
  const Buffer<char> data_;
  Band last_{-1, 0, 0, 0};
};

// The weights of each phase, for the channels whose gradient is wanted.
template <Element kElement>
class TransposedWeights {
 public:
  struct Phase {
    int row, column;
    std::vector<int> taps;
    int64_t offset;  // of its weights, [groups, taps, terms of a tap, 16] words
  };
  std::vector<Phase> phases;
  const int64_t tap_terms;

  TransposedWeights(int threads, const ConvShape& shape, const std::vector<Maps>& gradients)
      : tap_terms(shape.depthwise ? 1 : ceil_div(shape.outputs, kPerWord<kElement>)),
        shape_(shape),
        groups_(groups_of(gradients)),
        data_(words_per_tap() * weight_rows(shape) * shape.kernel_size) {
    const int size = shape.kernel_size, stride = shape.stride;
    int64_t words = 0;
    for (int row = 0; row < at_most<int64_t>(stride, shape.height); ++row) {
      for (int column = 0; column < at_most<int64_t>(stride, shape.width); ++column) {
        Phase phase{row, column, {}, words};
        for (int tap = 0; tap < weight_rows(shape) * size; ++tap) {
          const int dy = row + shape.padding - tap / size, dx = column + shape.padding - tap % size;
          if (dy % stride == 0 && dx % stride == 0) phase.taps.push_back(tap);
        }
        words += phase.taps.size() * words_per_tap();
        phases.push_back(phase);
      }
    }
    parallel_for(threads, groups_.size(), 4 * words, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) {
        for (const Phase& phase : phases) pack(phase, group);
      }
    });
  }

  bool empty() const { return groups_.empty(); }
  int64_t words_per_tap() const { return groups_.size() * tap_terms * kGroup; }
  const float* of(const Phase& phase) const { return data_ + phase.offset; }

 private:
  // Some of the joined channels. A group holds those of one source only.
  struct Group {
    int64_t first, channels;
  };

  static std::vector<Group> groups_of(const std::vector<Maps>& gradients) {
    std::vector<Group> groups;
    int64_t first = 0;
    for (const Maps& maps : gradients) {
      for (int64_t c = 0; maps.data && c < maps.channels; c += kGroup) {
        groups.push_back({first + c, at_most<int64_t>(maps.channels - c, kGroup)});
      }
      first += maps.channels;
    }
    return groups;
  }

  void pack(const Phase& phase, int64_t index) const {
    float* packed = data_ + phase.offset + index * phase.taps.size() * tap_terms * kGroup;
    if (shape_.depthwise) return pack_depthwise(shape_, index, phase.taps, packed);
    const Group group = groups_[index];
    for (const int tap : phase.taps) {
      int row = tap / shape_.kernel_size;
      // The weights are used upside down, which exchanges the outer two rows of a pair's four.
      if (shape_.by_row_pairs && row % 3 == 0) row = 3 - row;
      const int64_t first = tap % shape_.kernel_size * shape_.inputs + group.first;
      for (int64_t output = 0; output < shape_.outputs; output += kPerWord<kElement>) {
        for (int c = 0; c < kGroup; c += kWidth, packed += kWidth) {
          Vector weights[2] = {};
          IVYOLO_UNROLLED(i, kPerWord<kElement>) {
            const int lanes = output + i < shape_.outputs ? lanes_from(c, group.channels) : 0;
            weights[i] = load_weights(shape_, output + i, row, first + c, lanes);
          }
          Simd::store<kFloat>(packed, Simd::to_words<kElement>(weights[0], weights[1]));
        }
      }
    }
  }

  const ConvShape& shape_;
  const std::vector<Group> groups_;
  const Buffer<float> data_;
};

// One thread's means of writing the sources' gradients, band by band.
template <Element kElement>
class SourceGradient {
 public:
  SourceGradient(const ConvShape& shape, const std::vector<Maps>& gradients,
                 const TransposedWeights<kElement>& weights, const StagedGradient<kElement>& grad_y,
                 int64_t band_rows)
      : shape_(shape),
        gradients_(gradients),
        weights_(weights),
        grad_y_(grad_y),
        pairs_(shape, band_rows, grad_y.row_bytes) {
    const int size = shape.kernel_size, stride = shape.stride;
    for (int64_t image = 0; image < kPerWord<kElement>; ++image) {
      for (const auto& phase : weights.phases) {
        Product<kElement> product(shape, weights.of(phase));
        for (const int tap : phase.taps) {
          const int dy =
              shape.by_row_pairs ? tap / size : (phase.row + shape.padding - tap / size) / stride;
          const int dx = (phase.column + shape.padding - tap % size) / stride;
          const int64_t start = dy * grad_y.row_bytes + dx * grad_y.pixel_bytes;
          for (int64_t i = 0; i < weights.tap_terms; ++i) {
            product.add_term(start + i * kWord);
          }
        }
        for (int64_t row = 0; row < band_rows; row += shape.rows_at_once()) {
          const char* start = shape.by_row_pairs ? pairs_.data() + row / 2 * pairs_.pair_bytes() +
                                                       grad_y.pixel_bytes
                                                 : grad_y.at(image, row, 0);
          for (int64_t column = 0, x = phase.column; x < shape.width; ++column, x += stride) {
            product.add_pixel(start + column * grad_y.pixel_bytes,
                              (row * stride + phase.row) * shape.width + x);
          }
        }
        products_.push_back(std::move(product));
      }
    }
    for (const Maps& maps : gradients) {
      const int64_t pixels = maps.upsampled ? band_rows * stride * shape.width : 0;
      upsampled_.emplace_back(pixels * maps.pixel_stride);
    }
  }

  void write(const Band& band, Prefetcher& prefetcher) {
    const int64_t stride = shape_.stride, top = band.top * stride;
    const int64_t rows = at_most(band.rows * stride, shape_.height - top);
    auto product = products_.begin();
    for (int64_t image = band.image; image < band.image + band.images; ++image) {
      targets_.clear();
      for (size_t i = 0; i < gradients_.size(); ++i) {
        const Maps& maps = gradients_[i];
        if (!maps.data) continue;
        char* data = maps.upsampled ? upsampled_[i] : maps.at(image, top * shape_.width);
        add_targets<kElement>(targets_, data, maps.pixel_stride, maps.channels);
      }
      if (shape_.by_row_pairs) pairs_.compute(grad_y_.at(image - band.image, -1, -1), band);
      for (const auto& phase : weights_.phases) {
        product++->run(ceil_div(rows - phase.row, stride),
                       ceil_div(shape_.width - phase.column, stride), targets_, nullptr,
                       prefetcher);
      }
      for (size_t i = 0; i < gradients_.size(); ++i) {
        const Maps& maps = gradients_[i];
        if (maps.data && maps.upsampled) add_squares(upsampled_[i], maps, image, top, rows);
      }
    }
  }

 private:
  // Each pixel of an upsampled source was read as a square of four.
  void add_squares(char* band, const Maps& maps, int64_t image, int64_t top, int64_t rows) const {
    const int64_t width = shape_.width;
    for (int64_t row = 0; row < rows; row += 2) {
      const Run<kElement> fine(band + row * width * maps.pixel_stride, maps.pixel_stride);
      const Run<kElement> coarse(maps, image, (top + row) / 2 * (width / 2));
      for_strips(width / 2, maps.channels, [=] IVYOLO_STRIP {
        for (int64_t p = first; p < end; ++p) {
          Vector sum{};
          IVYOLO_UNROLLED(i, 4) sum += fine.load(2 * p + i % 2 + i / 2 * width, c, lanes);
          coarse.store(p, c, lanes, sum);
        }
      });
    }
  }

  const ConvShape& shape_;
  const std::vector<Maps>& gradients_;
  const TransposedWeights<kElement>& weights_;
  const StagedGradient<kElement>& grad_y_;
  const PairedRows<kElement> pairs_;
  std::vector<Product<kElement>> products_;  // for each image of a band, for each phase
  std::vector<Buffer<char>> upsampled_;      // a band's gradient before add_squares
  std::vector<Target> targets_;
};
