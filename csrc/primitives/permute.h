#pragma once

#include "csrc/primitives/node.h"

namespace moe {

// x's first `source_axes` axes number its rows. The result has the table's axes in their place.
mx::array copy_rows(Builder& builder, const mx::array& x, const mx::array& table, int source_axes);

}  // namespace moe
