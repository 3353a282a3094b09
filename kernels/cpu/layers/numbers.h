// The four stored number types, and conversions written so that they vectorise.
#pragma once

#include "dtype.h"
#include "geometry/scalar.h"

namespace ivyolo::cpu {

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

// The type in which sums of `Stored` values are taken.
template <class Stored>
using Sum = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

template <class Body>
void with_stored_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kFloat16) return body(Half{});
  if (dtype == Dtype::kBFloat16) return body(BFloat16{});
  with_box_type(dtype, body);
}

IVYOLO_INLINE float widen(float value) { return value; }
IVYOLO_INLINE double widen(double value) { return value; }
IVYOLO_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t(value) << 16); }

IVYOLO_INLINE float widen(Half value) {
  const uint32_t bits = uint32_t(value), magnitude = (bits & 0x7fff) << 13;
  const uint32_t normal = magnitude + (magnitude >= 31u << 23 ? 224u << 23 : 112u << 23);
  const float subnormal = bit_cast<float>(magnitude + (113u << 23)) - 0x1p-14f;
  const uint32_t result = magnitude < 1u << 23 ? bit_cast<uint32_t>(subnormal) : normal;
  return bit_cast<float>(result | (bits & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
template <class Stored>
IVYOLO_INLINE Stored narrow(Sum<Stored> value) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return Stored((value != value ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  } else if constexpr (std::is_same_v<Stored, Half>) {
    // Adding a power of two 13 places up lets the float adder round off the surplus digits.
    const float magnitude = at_most(std::fabs(value), 0x1p16f);
    const uint32_t exponent = at_least(bit_cast<uint32_t>(magnitude) & 0x7f800000, 113u << 23);
    const uint32_t rounder = exponent + (13u << 23);
    const uint32_t digits = bit_cast<uint32_t>(magnitude + bit_cast<float>(rounder)) - rounder;
    const uint32_t result = value != value ? 0x7e00 : digits + ((exponent - (113u << 23)) >> 13);
    return Stored(result | (bit_cast<uint32_t>(value) >> 16 & 0x8000));
  } else {
    return value;
  }
}

IVYOLO_INLINE double sigmoid(double z) { return 1 / (1 + std::exp(-z)); }

// Within 3e-7 of the true value, relatively, for z above -40. Below that it stays at 4e-18, far
// from the subnormal numbers, which are slow.
IVYOLO_INLINE float sigmoid(float z) {
  constexpr float kRounder = 0x1.8p23f;
  const float x = std::copysign(at_most(40.f, std::fabs(z)), -z);  // NaN passes through
  const float shifted = x * 1.44269504f + kRounder, doublings = shifted - kRounder;
  const float r = (x - doublings * 0.693359375f) + doublings * 2.12194440e-4f, r2 = r * r;
  // exp(r) = (even + odd) / (even - odd) by Pade, which shares its division with the sigmoid's.
  const float even = 120.f + 12.f * r2, odd = r * (60.f + r2);
  const float power = bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
  return (even - odd) / ((even - odd) + power * (even + odd));
}

}  // namespace ivyolo::cpu
