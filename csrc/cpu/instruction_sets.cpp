#include "csrc/cpu/cast.h"
#include "csrc/cpu/gradient.h"
#include "csrc/cpu/task.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace moe::cpu {
namespace {

struct Available {
  std::vector<std::string> names;
  std::vector<Kernel*> kernels;
  std::vector<CastKernels> casts;
  std::vector<GradientKernels> gradients;

  void add(const char* name, Kernel* kernel, CastKernels cast, GradientKernels gradient) {
    names.push_back(name);
    kernels.push_back(kernel);
    casts.push_back(cast);
    gradients.push_back(gradient);
  }
};

#if defined(__x86_64__)
bool has_avx2() {
  // Older versions of clang cannot be asked for F16C by name.
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni") &&
         __builtin_cpu_supports("avx512bf16");
}
#endif

Available detect() {
  Available sets;
#if defined(__x86_64__)
  if (has_avx512()) sets.add("avx512", run_avx512, casts_avx512, gradients_avx512);
  if (has_avx2()) sets.add("avx2", run_avx2, casts_avx2, gradients_avx2);
#endif
#if defined(__aarch64__)
  sets.add("neon", run_baseline, casts_baseline, gradients_baseline);
#else
  sets.add("baseline", run_baseline, casts_baseline, gradients_baseline);
#endif
  return sets;
}

// Never destroyed: a stream's thread may still be computing while the process exits.
const Available& available() {
  static const Available* const sets = new Available(detect());
  return *sets;
}

}  // namespace

const std::vector<std::string>& instruction_sets() { return available().names; }

Kernel* kernel_for(int instruction_set) { return available().kernels.at(instruction_set); }

const CastKernels& casts_for(int instruction_set) { return available().casts.at(instruction_set); }

const GradientKernels& gradients_for(int instruction_set) {
  return available().gradients.at(instruction_set);
}

}  // namespace moe::cpu
