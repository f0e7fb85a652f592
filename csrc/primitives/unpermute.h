#pragma once

#include "csrc/primitives/sort.h"

namespace moe {

// Sums rows [P, H] into slot_to_row's shape less its last axis, plus [H].
mx::array sum_rows(Builder& builder, const mx::array& rows, const mx::array& slot_to_row,
                   const MaybeArray& weights);

// The same for rows that lie in slot order.
mx::array sum_slots(Builder& builder, const mx::array& rows, const SlotArrays& slots,
                    const MaybeArray& weights, mx::Dtype type);

// The gradients of rows [P, H], and of each row's weight [P].
std::vector<mx::array> sum_rows_gradient(Builder& builder, const mx::array& rows,
                                         const mx::array& row_to_slot, const mx::array& weights,
                                         const mx::array& cotangent);

}  // namespace moe
