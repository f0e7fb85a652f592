// Packs of adjacent e4m3 codes. `Count` is 1, or 8 at an address aligned to 8 bytes.
#pragma once

#include "metal/formats/e4m3.h"
#include "portable/cast.h"

namespace moe {

// No argument is negative, and an unsigned product widens in one instruction.
MOE_FUNC size_t index_of(int row, int width, int column) {
  return size_t(uint(row)) * uint(width) + uint(column);
}

template <int Count>
struct Codes {
  uint words[(Count + 3) / 4];

  MOE_FUNC void load(const device uchar* from) thread {
    if constexpr (Count == 1) {
      words[0] = from[0];
    } else {
      load_words<Count>(from, words);
    }
  }

  MOE_FUNC float at(int i, float scale) const thread {
#if defined(MOE_CONVERTS_E4M3)
    return native_from_e4m3(words[i / 4], i % 4) * scale;
#else
    return Format<codes::e4m3<8>, kInputGroup, float, true>::one(words, i) * codes::e4m3<8>::kGain *
           scale;
#endif
  }
};

MOE_FUNC uint four_codes(const thread float* values) {
#if defined(MOE_CONVERTS_E4M3)
  return native_to_e4m3(values[0], values[1]) | (native_to_e4m3(values[2], values[3]) << 16);
#else
  return to_e4m3<uint>(values[0]) | (to_e4m3<uint>(values[1]) << 8) |
         (to_e4m3<uint>(values[2]) << 16) | (to_e4m3<uint>(values[3]) << 24);
#endif
}

template <int Count>
MOE_FUNC void store_codes(const thread float* values, device uchar* to) {
  if constexpr (Count == 1) {
    to[0] = uchar(to_e4m3<uint>(values[0]));
  } else {
    *reinterpret_cast<device uint2*>(to) = uint2{four_codes(values), four_codes(values + 4)};
  }
}

}  // namespace moe
