// MLX's types in the kernels' terms.
#pragma once

#include <string>

#include "csrc/launch/launch.h"
#include "portable/minifloat.h"

namespace moe {

inline Element element_of(mx::Dtype type) {
  if (type == mx::float16) return Element::float16;
  if (type == mx::bfloat16) return Element::bfloat16;
  return type == mx::float32 ? Element::float32 : Element::none;
}

inline Element element_of(const mx::array* array) {
  return array ? element_of(array->dtype()) : Element::none;
}

inline std::string shader_type(Element type) {
  constexpr const char* kNames[] = {"moe::NoScale", "half",      "bfloat",
                                    "float",        "moe::E8M0", "moe::E4M3"};
  return kNames[int(type)];
}

inline std::string shader_type(mx::Dtype type) { return shader_type(element_of(type)); }

template <typename T>
const T* data_of(const mx::array* array) {
  return array && array->size() != 0 ? array->data<T>() : nullptr;
}

template <typename T>
T* data_of(mx::array& array) {
  return array.size() != 0 ? array.data<T>() : nullptr;
}

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

}  // namespace moe
