#pragma once

#include <string>
#include <vector>

namespace moe {

// Names one specialisation of a shader.
struct Shader {
  std::vector<std::string> files;
  std::string entry;  // The template-id.
  int most_threads;
  int occupancy = 0;      // CUDA only: threadgroups that must fit on a multiprocessor, if any.
  int dynamic_bytes = 0;  // CUDA only: shared memory beyond the shader's own variables.
  std::vector<std::string> optional_files{};  // Read after the others, where they exist.
};

inline std::string template_argument(const std::string& text) { return text; }
inline std::string template_argument(const char* text) { return text; }
inline std::string template_argument(int value) { return std::to_string(value); }
inline std::string template_argument(bool value) { return value ? "true" : "false"; }

// "name<first, second>"
template <typename First, typename... Rest>
std::string template_id(std::string name, const First& first, const Rest&... rest) {
  name.append("<").append(template_argument(first));
  (name.append(", ").append(template_argument(rest)), ...);
  return name.append(">");
}

}  // namespace moe
