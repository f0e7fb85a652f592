#pragma once

#include <functional>

#include "csrc/launch/launch.h"

namespace moe {

// (inputs, cotangents, outputs) -> a gradient for each input
using Backward = std::function<std::vector<mx::array>(
    const std::vector<mx::array>&, const std::vector<mx::array>&, const std::vector<mx::array>&)>;

// The same outputs, with one gradient for all the launches that made them. Asking for the
// gradient of one of the `packed` arrays, which hold quantized weights, is an error.
std::vector<mx::array> with_gradient(const std::vector<mx::array>& inputs,
                                     const std::vector<mx::array>& packed,
                                     const std::vector<mx::array>& outputs, Backward backward,
                                     mx::Stream stream);

}  // namespace moe
