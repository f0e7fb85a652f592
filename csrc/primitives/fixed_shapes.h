// For graphs that hold a size as a constant, which mx.compile(shapeless=True) would replay as is.
#pragma once

#include "csrc/primitives/node.h"

namespace moe {

// `result`, which refuses to be replayed once one of the `given` arrays has another shape. Outside
// a trace this adds nothing. An absent array is null.
mx::array with_fixed_shapes(const char* op, mx::array result,
                            const std::vector<const mx::array*>& given, mx::Stream stream);

// The same for several results. Each can still be evaluated without the others.
std::vector<mx::array> each_with_fixed_shapes(const char* op, std::vector<mx::array> results,
                                              const std::vector<const mx::array*>& given,
                                              mx::Stream stream);

}  // namespace moe
