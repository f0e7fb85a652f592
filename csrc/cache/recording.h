// A part of a graph that can be made again for other inputs, without Python and without planning.
#pragma once

#include <optional>
#include <unordered_map>

#include "mlx/array.h"

namespace moe::cache {

namespace mx = mlx::core;

class Recording {
 public:
  // Keeps the operations between them, and none of `inputs`.
  Recording(const std::vector<mx::array>& inputs, const mx::array& output);

  bool uses(size_t input) const { return is_used_[input]; }

  // The inputs have the recorded shapes and types. One that is not used can be anything.
  mx::array replay(std::vector<mx::array> inputs) const;

 private:
  // An operation, or with no primitive a constant. Its outputs get the next numbers.
  struct Step {
    std::shared_ptr<mx::Primitive> primitive;
    std::vector<size_t> inputs;
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> types;
    std::optional<mx::array> constant;
  };

  size_t number_of(const mx::array& array, std::unordered_map<uintptr_t, size_t>& numbers);

  std::vector<Step> steps_;
  std::vector<bool> is_used_;  // For every number.
  size_t output_;
};

}  // namespace moe::cache
