#pragma once

#include "csrc/primitives/node.h"

namespace moe {

// Sums rows [..., H] into slot_to_row's shape less its last axis, plus [H]. If `rows_are_slots`,
// the rows lie in slot order, and `weights` gives the shape.
mx::array sum_rows(Builder& builder, const mx::array& rows, const mx::array& slot_to_row,
                   const MaybeArray& weights, bool rows_are_slots, mx::Dtype type);

// The gradients of rows [P, H], and of each row's weight [P].
std::vector<mx::array> sum_rows_gradient(Builder& builder, const mx::array& rows,
                                         const mx::array& row_to_slot, const mx::array& weights,
                                         const mx::array& cotangent);

}  // namespace moe
