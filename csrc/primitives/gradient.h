#pragma once

#include <functional>

#include "csrc/launch/launch.h"

namespace moe {

// (inputs, cotangents, outputs, the positions of some inputs) -> a gradient for each of those
using Backward = std::function<std::vector<mx::array>(
    const std::vector<mx::array>&, const std::vector<mx::array>&, const std::vector<mx::array>&,
    const std::vector<int>&)>;

// The same outputs, with one gradient for all the launches that made them.
std::vector<mx::array> with_gradient(std::vector<mx::array> inputs,
                                     const std::vector<mx::array>& outputs, Backward backward,
                                     mx::Stream stream);

}  // namespace moe
