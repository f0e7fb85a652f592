#include "csrc/cache/recording.h"

namespace moe::cache {

Recording::Recording(const std::vector<mx::array>& inputs, const mx::array& output)
    : is_used_(inputs.size()) {
  std::unordered_map<uintptr_t, size_t> numbers;
  for (size_t index = 0; index < inputs.size(); index++) numbers[inputs[index].id()] = index;
  output_ = number_of(output, numbers);
}

size_t Recording::number_of(const mx::array& array,
                            std::unordered_map<uintptr_t, size_t>& numbers) {
  if (!numbers.contains(array.id())) {
    Step step;
    std::vector<mx::array> outputs{array};
    if (array.has_primitive() && array.status() == mx::array::unscheduled) {
      step.primitive = array.primitive_ptr();
      for (const mx::array& in : array.inputs()) step.inputs.push_back(number_of(in, numbers));
      outputs = array.outputs();
    } else {
      step.constant = array;
    }
    for (const mx::array& out : outputs) {
      step.shapes.push_back(out.shape());
      step.types.push_back(out.dtype());
      numbers[out.id()] = is_used_.size();
      is_used_.push_back(false);
    }
    steps_.push_back(std::move(step));
  }
  const size_t number = numbers[array.id()];
  is_used_[number] = true;
  return number;
}

mx::array Recording::replay(std::vector<mx::array> arrays) const {
  for (const Step& step : steps_) {
    if (step.constant) {
      arrays.push_back(*step.constant);
      continue;
    }
    std::vector<mx::array> inputs;
    for (const size_t number : step.inputs) inputs.push_back(arrays[number]);
    for (mx::array& out : mx::array::make_arrays(step.shapes, step.types, step.primitive, inputs)) {
      arrays.push_back(std::move(out));
    }
  }
  return arrays[output_];
}

}  // namespace moe::cache
