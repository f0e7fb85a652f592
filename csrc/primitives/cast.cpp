#include "csrc/primitives/cast.h"

#include <bit>

#include "csrc/cpu/cast.h"
#include "csrc/primitives/dense.h"
#include "csrc/primitives/types.h"

namespace moe {
namespace {

bool divides_tile(int side) { return side >= kCastPack && kCastTile % side == 0; }

struct Cast {
  static constexpr const char* kName = "MoeCast";
  enum Operand { kX, kXScales, kTable, kMaxima };
  enum class Method { flat, tall, any };

  int columns;
  BlockShape block;
  bool gated;
  bool round_scales;
  CastStage stage;

  Method method() const {
    if (stage != CastStage::whole || columns % kCastPack != 0) return Method::any;
    if (block.rows == 1 && divides_tile(block.columns)) return Method::flat;
    const bool is_tall =
        divides_tile(block.rows) && (block.columns == 1 || divides_tile(block.columns));
    return is_tall ? Method::tall : Method::any;
  }

  int pack() const {
    return columns % kCastPack == 0 && block.columns % kCastPack == 0 ? kCastPack : 1;
  }

  static int rows(const Operands& in) { return (in[kTable] ? in[kTable] : in[kX])->shape(0); }

  static Element x_type(const Operands& in) {
    return in[kXScales] ? Element::e4m3 : element_of(in[kX]);
  }

  std::vector<mx::Shape> shapes(const Operands& in) const {
    return {{stage == CastStage::measure ? 0 : rows(in), columns},
            {int(ceil_div(rows(in), block.rows)), int(ceil_div(columns, block.columns))}};
  }

  bool fits(const Operands& in) const {
    const int width = columns * (gated ? 2 : 1);
    const mx::Shape scales{in[kX]->shape(0), int(ceil_div(width, kInputGroup))};
    return in[kX]->shape(1) == width && (!in[kXScales] || in[kXScales]->shape() == scales);
  }

  Shader shader(const Operands& in, const Engine&) const {
    const std::string x = shader_type(x_type(in));
    const std::string entry =
        method() == Method::any
            ? template_id("cast_any", x, gated, pack())
            : template_id(method() == Method::flat ? "cast_flat" : "cast_tall", x, gated);
    Shader shader{{"metal/cast.metal"}, entry, kCastThreads};
    // Left alone, NVIDIA's compiler keeps the tile widened, and too few threadgroups overlap.
    if (method() == Method::tall && !gated && in[kX]->itemsize() < 4) shader.occupancy = 3;
    return shader;
  }

  CastParams params(const Operands& in) const {
    const int part_rows = stage == CastStage::encode ? 1 : block.rows;
    // A SIMD group reads adjacent packs, and more threads join once each has four packs of a row.
    const int packs = std::bit_ceil(unsigned(ceil_div(std::min(block.columns, columns), pack())));
    const int across = std::clamp(packs / 4, std::min(packs, 32), kCastThreads);
    const int down =
        std::min<int>(std::bit_floor(unsigned(part_rows)), kCastThreads / std::max(across, 32));
    return {.rows = rows(in),
            .columns = columns,
            .sources = in[kX]->shape(0),
            .has_table = in[kTable] != nullptr,
            .block_rows = block.rows,
            .block_columns = block.columns,
            .round_scales = round_scales,
            .stage = stage,
            .part_rows = part_rows,
            .across = across,
            .beside = kCastThreads / across / down};
  }

  Dispatch dispatch(const Operands& in, const std::vector<mx::array>&) const {
    const CastParams p = params(in);
    if (method() == Method::any) {
      const int64_t parts = ceil_div(p.rows, p.part_rows) * ceil_div(columns, block.columns);
      return {p, ceil_div(parts, p.beside), kCastThreads};
    }
    const int height = kCastDown * (method() == Method::flat ? kFlatTurns : kTallTurns);
    return {p, ceil_div(p.rows, height) * ceil_div(columns, kCastTile), kCastThreads};
  }

  std::function<void()> cpu_task(const Operands& in, std::vector<mx::array>& out,
                                 const Engine& engine) const {
    const cpu::Cast cast{.params = params(in),
                         .x = data_of<uint8_t>(in[kX]),
                         .x_type = x_type(in),
                         .x_scales = data_of<float>(in[kXScales]),
                         .gated = gated,
                         .table = data_of<uint32_t>(in[kTable]),
                         .maxima = data_of<float>(in[kMaxima]),
                         .codes = data_of<uint8_t>(out[0]),
                         .scales = data_of<float>(out[1])};
    return [cast, set = engine.instruction_set] { cpu::run(cast, set); };
  }

  bool operator==(const Cast&) const = default;
};

struct CastBack {
  static constexpr const char* kName = "MoeCastBack";
  enum Operand { kCodes, kScales };

  int columns;
  BlockShape block;
  Element type;

  int pack() const {
    const bool fits_blocks = block.columns == 1 || block.columns % kCastPack == 0;
    return columns % kCastPack == 0 && fits_blocks ? kCastPack : 1;
  }

  std::vector<mx::Shape> shapes(const Operands& in) const { return {in[kCodes]->shape()}; }

  bool fits(const Operands& in) const {
    const mx::Shape scales{int(ceil_div(in[kCodes]->shape(0), block.rows)),
                           int(ceil_div(columns, block.columns))};
    return in[kCodes]->shape(1) == columns && (!in[kScales] || in[kScales]->shape() == scales);
  }

  Shader shader(const Operands&, const Engine&) const {
    return {{"metal/cast_back.metal"},
            template_id("cast_back", shader_type(type), pack()),
            kCastThreads};
  }

  CastBackParams params(const Operands& in) const {
    const int rows = in[kCodes]->shape(0);
    return {rows, columns, block.rows, block.columns, in[kScales] ? in[kScales]->shape(1) : 0};
  }

  Dispatch dispatch(const Operands& in, const std::vector<mx::array>&) const {
    const CastBackParams p = params(in);
    return {p, ceil_div(p.rows, kCastTile) * ceil_div(columns, kCastAcross * pack()), kCastThreads};
  }

  std::function<void()> cpu_task(const Operands& in, std::vector<mx::array>& out,
                                 const Engine& engine) const {
    const cpu::CastBack cast{params(in), data_of<uint8_t>(in[kCodes]), data_of<float>(in[kScales]),
                             data_of<uint8_t>(out[0]), type};
    return [cast, set = engine.instruction_set] { cpu::run(cast, set); };
  }

  bool operator==(const CastBack&) const = default;
};

// A few such blocks, as with one scale for a whole tensor, would leave most cores idle.
bool is_split(BlockShape block) {
  return block.rows > 1 && block.columns > kCastTile &&
         int64_t(block.rows) * block.columns > 1 << 16;
}

}  // namespace

std::vector<mx::array> encode(Builder& builder, const CastInput& input, BlockShape block,
                              bool round_scales) {
  const auto launch = [&](const CastInput& in, BlockShape shape, CastStage stage,
                          const MaybeArray& maxima) {
    const Cast op{in.x.shape(1) / (in.gated ? 2 : 1), shape, in.gated, round_scales, stage};
    return apply(builder, op,
                 {{in.x, Alignment::vector}, {in.scales, Alignment::element}, in.table, maxima},
                 {mx::uint8, mx::float32});
  };
  if (!is_split(block)) return launch(input, block, CastStage::whole, std::nullopt);
  CastInput ready = input;
  ready.x = dense(input.x, Alignment::vector, builder);
  const mx::array of_rows = launch(ready, {1, block.columns}, CastStage::measure, std::nullopt)[1];
  const mx::array of_blocks =
      launch({of_rows}, {block.rows, 1}, CastStage::measure, std::nullopt)[1];
  return launch(ready, block, CastStage::encode, of_blocks);
}

mx::array decode(Builder& builder, const mx::array& codes, const MaybeArray& scales,
                 BlockShape block, mx::Dtype type) {
  return apply(
      builder,
      CastBack{codes.shape(1), scales ? block : BlockShape{1, kCastTile}, element_of(type)},
      {{codes, Alignment::vector}, {scales, Alignment::element}}, {type})[0];
}

}  // namespace moe
