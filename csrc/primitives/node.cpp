#include "csrc/primitives/node.h"

namespace moe {

Operands NodeBase::operands_of(const std::vector<mx::array>& inputs) const {
  Operands operands(binding_.count);
  for (int index = 0, next = 0; index < binding_.count; index++) {
    operands[index] = binding_.present >> index & 1 ? &inputs[next++] : nullptr;
  }
  return operands;
}

void NodeBase::make_readable(Operands& operands, uint32_t strided, std::vector<mx::array>& copies) {
  const uint32_t checked = binding_.checked & ~strided;
  for (int index = 0; index < binding_.count; index++) {
    const Alignment alignment =
        binding_.in_vectors >> index & 1 ? Alignment::vector : Alignment::element;
    if (!(checked >> index & 1) || is_dense(*operands[index], alignment, stream())) continue;
    copies.reserve(binding_.count);
    operands[index] = &copies.emplace_back(dense_copy(*operands[index], stream()));
  }
}

}  // namespace moe
