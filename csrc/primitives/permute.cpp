#include "csrc/primitives/permute.h"

#include "csrc/cpu/routing.h"
#include "csrc/plan/plan.h"
#include "csrc/primitives/types.h"

namespace moe {
namespace {

struct Permute {
  static constexpr const char* kName = "MoePermute";
  enum Operand { kX, kTable };

  int source_axes;
  int word_bytes;

  static int row_bytes(const mx::array& x, int source_axes) {
    int bytes = x.itemsize();
    for (int axis = source_axes; axis < int(x.ndim()); axis++) bytes *= x.shape(axis);
    return bytes;
  }

  std::vector<mx::Shape> shapes(const Operands& in) const {
    mx::Shape shape = in[kTable]->shape();
    shape.insert(shape.end(), in[kX]->shape().begin() + source_axes, in[kX]->shape().end());
    return {shape};
  }

  bool fits(const Operands& in) const { return row_bytes(*in[kX], source_axes) % word_bytes == 0; }

  Shader shader(const Operands&, const Engine&) const {
    constexpr const char* kWords[] = {"uchar", "ushort", "uint", "uint2", "uint4"};
    const std::string word = kWords[__builtin_ctz(word_bytes)];
    return {{"metal/permute.metal"}, template_id("permute", word), kRowThreads};
  }

  PermuteParams params(const Operands& in) const {
    const int bytes = row_bytes(*in[kX], source_axes);
    const int sources = int(in[kX]->nbytes() / bytes), rows = int(in[kTable]->size());
    return {rows, sources, bytes, choose_copy_span(sources, rows, bytes) / word_bytes};
  }

  Dispatch dispatch(const Operands& in, const std::vector<mx::array>&) const {
    const PermuteParams p = params(in);
    const int64_t across = ceil_div(p.row_bytes / word_bytes, p.span) * p.span;
    return {p, ceil_div(ceil_div(p.rows, kWordsPerThread) * across, kRowThreads), kRowThreads};
  }

  std::function<void()> cpu_task(const Operands& in, std::vector<mx::array>& out,
                                 const Engine&) const {
    return [p = params(in), x = data_of<uint8_t>(in[kX]), table = data_of<uint32_t>(in[kTable]),
            to = data_of<uint8_t>(out[0])] { cpu::permute(p, x, table, to); };
  }

  bool operator==(const Permute&) const = default;
};

}  // namespace

mx::array copy_rows(Builder& builder, const mx::array& x, const mx::array& table, int source_axes) {
  const int bytes = Permute::row_bytes(x, source_axes) | 16;
  return apply(builder, Permute{source_axes, bytes & -bytes}, {{x, Alignment::vector}, table},
               {x.dtype()})[0];
}

}  // namespace moe
