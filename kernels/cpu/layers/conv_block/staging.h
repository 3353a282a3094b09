// A band's sources are copied into one padded map, which joins and upsamples them on the way.
//
// A bfloat16 multiply-add sums two products. The convolution sums over channels, whose neighbours
// already share a word. The weights' gradient sums over pixels, so for it two images are paired:
// each word holds the same element of both.

constexpr int kWidth = kGroup / kPerGroup;  // the lanes of a vector
constexpr Element kFloat = Element::kFloat32;
template <Element kElement>
constexpr int kBytes = kVectorBytes<kElement> / kWidth;  // of an element
template <Element kElement>
constexpr int kPerWord = kWord / kBytes<kElement>;

// The lanes of the vector at `first` that lie below `count`.
IVYOLO_INLINE int lanes_from(int64_t first, int64_t count) {
  return int(clamp<int64_t>(count - first, 0, kWidth));
}

// Calls `body` with the element as a compile-time constant.
template <class Body>
IVYOLO_INLINE void with_float_element(Element element, const Body& body) {
  if constexpr (Simd::kHasBFloat16) {
    if (element == Element::kBFloat16) {
      return body(std::integral_constant<Element, Element::kBFloat16>{});
    }
  }
  body(std::integral_constant<Element, kFloat>{});
}

template <Element kElement, bool kPaired>
class StagedSources {
 public:
  static constexpr int kSize = kPaired ? kWord : kBytes<kElement>;
  const int64_t pixel_bytes, row_bytes;

  StagedSources(const ConvShape& shape, int64_t band_rows)
      : pixel_bytes(shape.inputs * kSize),
        // A window of an odd number of bfloat16 is read with one more, so a row ends in spare
        // zeros.
        row_bytes(ceil_div((shape.width + 2 * shape.padding) * pixel_bytes + 2, 64) * 64),
        shape_(shape),
        data_(shape.rows_read(band_rows) * row_bytes) {}

  const char* data() const { return data_; }

  // Where the window of a pixel of the band's output starts, in bytes. By row pairs it is in the
  // PairedRows, which has twice the rows.
  int64_t window(int64_t row, int64_t column) const {
    return (row * shape_.rows_at_once() * row_bytes + column * pixel_bytes) * shape_.stride;
  }

  void read(const Band& band) {
    const int64_t left = shape_.padding * pixel_bytes, right = left + shape_.width * pixel_bytes;
    for (int64_t i = 0; i < shape_.rows_read(band.even_rows()); ++i) {
      char* row = data_ + i * row_bytes;
      const int64_t y = first_row(band) + i;
      if (y < 0 || y >= shape_.height) {
        memset(row, 0, row_bytes);
        continue;
      }
      memset(row, 0, left);
      memset(row + right, 0, row_bytes - right);
      row += left;
      for (const Maps& source : shape_.sources) {
        read_row(source, band, y, row);
        row += source.channels * kSize;
      }
    }
  }

  void announce(const Band& band, Prefetcher& prefetcher) const {
    const int64_t top = first_row(band), bottom = top + shape_.rows_read(band.rows);
    for (const Maps& source : shape_.sources) {
      for (int64_t image = band.image; image < band.image + band.images; ++image) {
        prefetcher.add(source, image, top, bottom, shape_.height, shape_.width);
      }
    }
  }

 private:
  int64_t first_row(const Band& band) const { return band.top * shape_.stride - shape_.padding; }

  void read_row(const Maps& source, const Band& band, int64_t y, char* row) const {
    const int shift = source.upsampled;
    const char* from = source.at(band.image, (y >> shift) * (shape_.width >> shift));
    const int64_t partner = (band.images - 1) * source.image_stride;  // a lone image is its own
    const int64_t from_step = source.pixel_stride, to_step = pixel_bytes;
    int64_t pixels = shape_.width, run = source.channels;
    if (!shift && run == shape_.inputs && from_step == run * kBytes<kElement>) {
      run *= pixels, pixels = 1;
      if (!kPaired) return void(memcpy(row, from, run * kSize));
    }
    const auto copy = [&](int64_t x, int64_t c, int lanes) __attribute__((always_inline)) {
      const char* low = from + (x >> shift) * from_step + c * kBytes<kElement>;
      char* to = row + x * to_step + c * kSize;
      if constexpr (kPaired) {
        Simd::store<kFloat>(to, Simd::load_words<kElement>(low, low + partner, lanes), lanes);
      } else if (lanes == kWidth) {
        memcpy(to, low, kWidth * kSize);
      } else {
        Simd::store<kElement>(to, Simd::load<kElement>(low, lanes), lanes);
      }
    };
    const int64_t whole = run / kWidth * kWidth;
    for (int64_t x = 0; x < pixels; ++x) {
      for (int64_t c = 0; c < whole; c += kWidth) copy(x, c, kWidth);
      if (whole < run) copy(x, whole, int(run - whole));
    }
  }

  const ConvShape& shape_;
  const Buffer<char> data_;
};
