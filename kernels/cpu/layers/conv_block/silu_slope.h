// The derivative of SiLU, as exactly as the type of the gradient can show.

struct ExactSiluSlope {
  IVYOLO_INLINE Vector operator()(Vector z) const {
    const Vector gate = 1.f / silu_denominator<kFloat>(z);
    return gate + gate * (z - z * gate);
  }
};

// The derivative as 31 parabolas in t = z * kStepsPerUnit, each for the t that round to its index.
// The outer two are the constants 0 and 1. It is within 8e-4 of the true value: a piece's width
// cubed, over 192, times the largest third derivative, which is 1/2.
struct SiluParabolas {
  static constexpr float kStepsPerUnit = 1.5f;
  float coefficients[3][32] = {};  // of 1, t and t^2, by the index modulo 32

  SiluParabolas() {
    const auto slope = [](double t) {
      const double z = t / kStepsPerUnit, gate = 1 / (1 + std::exp(-z));
      return gate * (1 + z * (1 - gate));
    };
    for (int i = -14; i <= 14; ++i) {
      // Each passes through the three Chebyshev nodes of its piece.
      const double gap = std::sqrt(3.0) / 4;
      const double low = slope(i - gap), middle = slope(i), high = slope(i + gap);
      const double linear = (high - low) / (2 * gap);
      const double square = (high + low - 2 * middle) / (2 * gap * gap);
      coefficients[0][i & 31] = float(middle - linear * i + square * i * i);
      coefficients[1][i & 31] = float(linear - 2 * square * i);
      coefficients[2][i & 31] = float(square);
    }
    coefficients[0][15] = 1;
  }
};

// The table takes two thirds of the formula's time.
template <class Simd>  // only some have a Lookup
class TabledSiluSlope {
 public:
  IVYOLO_INLINE TabledSiluSlope() {
    static const SiluParabolas parabolas;
    memcpy(coefficients_, parabolas.coefficients, sizeof coefficients_);
  }

  IVYOLO_INLINE Vector operator()(Vector z) const {
    const Vector t = Simd::Lookup::limit(z * SiluParabolas::kStepsPerUnit);
    const typename Simd::Lookup piece(t);
    return (piece(coefficients_[2]) * t + piece(coefficients_[1])) * t + piece(coefficients_[0]);
  }

 private:
  Vector coefficients_[3][2];
};

template <Element kElement>
using SiluSlope = std::conditional_t<kElement == kFloat, ExactSiluSlope, TabledSiluSlope<Simd>>;
