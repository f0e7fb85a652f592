// Finds a format's decoder. A row of the table that has none does not compile.
#pragma once

#include "all_formats.h"

namespace moe::cpu {
namespace {

constexpr int kModeCount = sizeof(kModes) / sizeof(Mode);

constexpr bool has_width(const Mode& mode, int bits) {
  bool found = mode.format.bits == bits;
  for (const int width : mode.widths) found |= width == bits;
  return found;
}

// Modes share decoders, and each is compiled in once.
constexpr bool is_first_use(int row, int bits) {
  for (int before = 0; before < row; ++before) {
    if (kModes[before].format.codes == kModes[row].format.codes && has_width(kModes[before], bits))
      return false;
  }
  return has_width(kModes[row], bits);
}

// Calls body(decoder).
template <typename Body>
MOE_INLINE void with_decoder(const Format& format, Body body) {
  // Widths are 1 to 8, 16 and 32.
  constexpr int kWidths = 10;
  unrolled<kModeCount * kWidths>([&](auto index) MOE_LAMBDA {
    constexpr int kRow = decltype(index)() / kWidths, kPlace = decltype(index)() % kWidths;
    constexpr int kBits = kPlace < 8 ? kPlace + 1 : 16 << (kPlace - 8);
    if constexpr (is_first_use(kRow, kBits)) {
      constexpr Codes kKind = kModes[kRow].format.codes;
      if (format.codes == kKind && format.bits == kBits) body(Decoder<kKind, kBits>{});
    }
  });
}

// The value of a code whose integer is 1.
float integer_step(const Format& format) {
  float step = 1;
  with_decoder(format, [&]<typename D>(D) { step = 1 / D::kIntegerGain; });
  return step;
}

}  // namespace
}  // namespace moe::cpu
