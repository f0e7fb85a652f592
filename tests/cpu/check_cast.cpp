// Casts of random shapes against plain loops, in buffers of exactly the right size.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "csrc/cpu/cast.h"
#include "csrc/cpu/matmul.h"

namespace moe::cpu {
namespace {

std::mt19937 generator(1);

int up_to(int most) { return 1 + int(generator() % most); }
int blocks_in(int count, int size) { return (count + size - 1) / size; }

struct ExactMath {
  static float divide(float top, float bottom) { return top / bottom; }
};

// The input is FP8, so that every decoder and encoder takes part.
bool passes(int instruction_set) {
  const int rows = up_to(40), columns = up_to(up_to(2) == 1 ? 70 : 4500), sources = up_to(20);
  const int height = up_to(up_to(50)), width = up_to(up_to(2) == 1 ? 3 : 2 * columns);
  const int groups = blocks_in(columns, kInputGroup), across = blocks_in(columns, width);
  const bool round_scales = up_to(2) == 1;
  std::vector<uint8_t> x(sources * columns), codes(rows * columns);
  std::vector<float> x_scales(sources * groups), scales(blocks_in(rows, height) * across);
  std::vector<uint32_t> table(rows);
  for (uint8_t& code : x) code = uint8_t(generator());
  for (float& scale : x_scales) scale = up_to(1000) / 7.0f;
  for (uint32_t& source : table) source = up_to(sources + 2) - 2;

  const CastParams p{.rows = rows,
                     .columns = columns,
                     .sources = sources,
                     .has_table = 1,
                     .block_rows = height,
                     .block_columns = width,
                     .round_scales = round_scales,
                     .part_rows = height};
  run(Cast{p, x.data(), Element::e4m3, x_scales.data(), false, table.data(), nullptr, codes.data(),
           scales.data()},
      instruction_set);
  std::vector<float> back(codes.size());
  run(CastBack{{rows, columns, height, width, across},
               codes.data(),
               scales.data(),
               back.data(),
               Element::float32},
      instruction_set);

  const auto value = [&](int at) {
    const uint32_t source = table[at / columns], column = at % columns;
    if (source >= uint32_t(sources)) return 0.0f;
    return from_e4m3(x[source * columns + column]) *
           x_scales[source * groups + column / kInputGroup];
  };
  const auto block_of = [&](int at) {
    return at / columns / height * across + at % columns / width;
  };
  std::vector<float> largest(scales.size());
  for (int at = 0; at < rows * columns; ++at) {
    largest[block_of(at)] = std::fmax(largest[block_of(at)], std::fabs(value(at)));
  }
  for (int at = 0; at < rows * columns; ++at) {
    const BlockScale block = block_scale<ExactMath>(largest[block_of(at)], round_scales);
    const uint32_t code = to_e4m3<uint32_t>(value(at) * block.multiplier);
    const bool comes_back =
        code == 0x7F ? std::isnan(back[at]) : back[at] == from_e4m3(code) * block.scale;
    if (codes[at] == code && scales[block_of(at)] == block.scale && comes_back) continue;
    std::printf("%d x %d in blocks of %d x %d differs at %d\n", rows, columns, height, width, at);
    return false;
  }
  return true;
}

}  // namespace
}  // namespace moe::cpu

int main() {
  constexpr int kCases = 150;
  for (size_t set = 0; set < moe::cpu::instruction_sets().size(); ++set) {
    for (int turn = 0; turn < kCases; ++turn) {
      if (!moe::cpu::passes(int(set))) return 1;
    }
  }
  std::printf("%d casts passed\n", kCases);
}
