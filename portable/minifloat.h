// The small floating-point types of quantized weights, widened without touching a subnormal,
// since Apple GPUs may flush those to zero.
#pragma once

#include "portable/language.h"

namespace moe {

// The type of an array that a kernel learns at run time. `none` marks an absent array.
enum class Element : int { none, float16, bfloat16, float32, e8m0, e4m3 };

MOE_FUNC float float_from_bits(uint32_t bits) { return MOE_BIT_CAST(float, bits); }
MOE_FUNC uint32_t bits_of(float value) { return MOE_BIT_CAST(uint32_t, value); }
MOE_FUNC float quiet_nan() { return float_from_bits(0x7FC00000u); }

// Widens a sign, exponent and mantissa that sit in the low bits of `code`.
template <int ExponentBits, int MantissaBits>
MOE_FUNC float from_minifloat(uint32_t code) {
  const uint32_t bias = (1u << (ExponentBits - 1)) - 1;
  const uint32_t magnitude = code & ((1u << (ExponentBits + MantissaBits)) - 1);
  const uint32_t sign = (code << (31 - ExponentBits - MantissaBits)) & 0x80000000u;
  const float normal = float_from_bits((magnitude << (23 - MantissaBits)) + ((127 - bias) << 23));
  // Exponent 0 has no leading one. That makes its value 2 * normal - 2^(1 - bias), and for every
  // other exponent this expression is at least `normal`.
  const float subnormal = 2.0f * normal - float_from_bits((128 - bias) << 23);
  return float_from_bits(bits_of(subnormal < normal ? subnormal : normal) | sign);
}

MOE_FUNC float from_e2m1(uint32_t code) { return from_minifloat<2, 1>(code); }

MOE_FUNC float from_e4m3(uint32_t code) {
  return (code & 0x7Fu) == 0x7Fu ? quiet_nan() : from_minifloat<4, 3>(code);
}

// Byte 0 is 2^-127, which float32 itself holds as a subnormal.
MOE_FUNC float from_e8m0(uint32_t code) {
  return code == 0xFFu ? quiet_nan() : float_from_bits(code == 0 ? 0x00400000u : code << 23);
}

}  // namespace moe
