#if defined(__x86_64__)

#include "csrc/cpu/kernel/cast.h"
#include "csrc/cpu/kernel/gradient.h"
#include "csrc/cpu/kernel/run_task.h"

void moe::cpu::run_avx512(const Task& task, Scratch& scratch) { run_task(task, scratch); }

const moe::cpu::CastKernels moe::cpu::casts_avx512{cast_region, cast_back_region};

const moe::cpu::GradientKernels moe::cpu::gradients_avx512{activation_gradient, outer_sums};

#endif
