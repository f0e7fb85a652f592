// The one table of weight formats. Each row names a kind of code, and needs a file of that name in
// metal/formats/ and a decoder in csrc/cpu/formats/.
#pragma once

#include <string_view>

#include "portable/matmul_params.h"

namespace moe {

// The name of a kind of code as a number, so that it can select a template.
enum class Codes : uint64_t {};

consteval Codes operator""_codes(const char* name, size_t length) {
  uint64_t letters = 0;
  for (size_t i = 0; i < length; i++) letters |= uint64_t(name[i]) << 8 * i;
  return Codes(letters);
}

enum class Layout {
  groups,  // MLX's: codes packed into uint32, and a scale for each group of a row.
  blocks,  // One-byte codes, and a float32 scale for each block of rows and columns.
  plain,   // No scales.
};

// Each weight row is one little-endian stream of `bits`-bit codes, a multiple of 16 codes long.
struct Format {
  Codes codes;
  int bits;
  int group;      // Codes per scale: a power of two, 16 or more. Only a block may end short.
  Element scale;  // The scales' type, and the biases'.
  Layout layout = Layout::groups;
  bool has_biases = false;

  bool operator==(const Format&) const = default;
};

struct Mode {
  std::string_view name;  // What users call it. A plain one is named after its type.
  // Scales of the type `none` are as floating point as they are given.
  Format format;
  // What may replace the format's own, ending at the first zero.
  int widths[8] = {};
  int groups[4] = {};
  bool takes_global_scale = false;
};

// Longer than any row.
constexpr int kWholeRow = 1 << 25;

// clang-format off
constexpr Mode kModes[] = {
    {"affine", {"integer"_codes, 4, 64, Element::none, Layout::groups, true}, {1, 2, 3, 4, 5, 6, 8}, {32, 64, 128}},
    {"mxfp4", {"e2m1"_codes, 4, 32, Element::e8m0}},
    {"mxfp8", {"e4m3"_codes, 8, 32, Element::e8m0}},
    {"nvfp4", {"e2m1"_codes, 4, 16, Element::e4m3}, {}, {}, true},
    {"fp8", {"e4m3"_codes, 8, 128, Element::float32, Layout::blocks}},
    {"float16", {"half"_codes, 16, kWholeRow, Element::none, Layout::plain}},
    {"bfloat16", {"bfloat"_codes, 16, kWholeRow, Element::none, Layout::plain}},
    {"float32", {"float"_codes, 32, kWholeRow, Element::none, Layout::plain}},
};
// clang-format on

}  // namespace moe
