// A 3 x 3 convolution with stride 1 gives two rows for the products of four rows of weights, where
// it would take six. This is Winograd's F(2, 3) down the columns (Lavin and Gray 2016,
// arXiv:1509.09308). With d0..d3 the rows that are read, and g0..g2 those of the weights:
//
//   t = (d0 - d2, d1 + d2, d2 - d1, d1 - d3)
//   w = (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
//   m[i] = the row t[i] convolved with the row w[i]
//   upper row = m0 + m1 + m2, lower row = m1 - m2 - m3
//
// t and w are rounded to the maps' type, which adds an error like that of rounding the result.

constexpr int kPairRows = 4;

// The rows t of each pair of a band's rows. Its elements are laid out like those of its source.
template <Element kElement>
class PairedRows {
 public:
  PairedRows(const ConvShape& shape, int64_t band_rows, int64_t row_bytes)
      : row_bytes_(row_bytes), data_(shape.by_row_pairs ? band_rows / 2 * pair_bytes() : 0) {}

  const char* data() const { return data_; }
  int64_t pair_bytes() const { return kPairRows * row_bytes_; }

  // `padded` starts one row above the band. Its rows are whole cache lines.
  void compute(const char* padded, const Band& band) const {
    const int64_t step = row_bytes_;
    for (int64_t pair = 0; pair < ceil_div(band.rows, 2); ++pair) {
      const char* from = padded + 2 * pair * step;
      char* to = data_ + pair * pair_bytes();
      for (int64_t at = 0; at < step; at += sizeof(Vector)) {
        // The low and the high half of each word are taken apart, so no lane has to move.
        Vector low[kPairRows], high[kPairRows];
        IVYOLO_UNROLLED(i, kPairRows) {
          const auto words = Simd::Integers(Simd::load<kFloat>(from + i * step + at));
          low[i] = Vector(kElement == kFloat ? words : words << 16);
          high[i] = Vector(words & ~0xffff);
        }
        IVYOLO_UNROLLED(i, kPairRows) {
          Simd::store<kFloat>(to + i * step + at, Simd::to_words<kElement>(t(low, i), t(high, i)));
        }
      }
    }
  }

 private:
  IVYOLO_INLINE static Vector t(const Vector (&d)[kPairRows], int i) {
    return i == 0 ? d[0] - d[2] : i == 1 ? d[1] + d[2] : i == 2 ? d[2] - d[1] : d[1] - d[3];
  }

  const int64_t row_bytes_;
  const Buffer<char> data_;
};

// The rows of weights that the products take.
IVYOLO_INLINE int weight_rows(const ConvShape& shape) {
  return shape.by_row_pairs ? kPairRows : shape.kernel_size;
}

// Some of the weights of one output in one of those rows, from element `first` of it on.
IVYOLO_INLINE Vector load_weights(const ConvShape& shape, int64_t output, int row, int64_t first,
                                  int lanes) {
  const int64_t run = shape.kernel_size * shape.inputs;
  const float* weights = shape.weights + output * shape.kernel_size * run + first;
  const auto g = [&](int ky) { return Simd::load<kFloat>(weights + ky * run, lanes); };
  if (!shape.by_row_pairs || row == 0) return g(row);
  if (row == 3) return g(2);
  return (g(0) + g(2) + (row == 1 ? g(1) : -g(1))) * 0.5f;
}
