// The kernels with no extra compiler flags: NEON on arm64, and SSE2 on x86-64.
#include "csrc/cpu/kernel/cast.h"
#include "csrc/cpu/kernel/gradient.h"
#include "csrc/cpu/kernel/run_task.h"

void moe::cpu::run_baseline(const Task& task, Scratch& scratch) { run_task(task, scratch); }

const moe::cpu::CastKernels moe::cpu::casts_baseline{cast_region, cast_back_region};

const moe::cpu::GradientKernels moe::cpu::gradients_baseline{activation_gradient, outer_sums};
