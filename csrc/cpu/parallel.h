#pragma once

#include <cstdint>
#include <functional>

namespace moe::cpu {

// The threads that parallel_for may use, the caller's included.
int thread_count();

// Calls task(0) ... task(tasks - 1) on the pool and returns when all are done. An exception in a
// task is thrown here. Several threads may call this at once, and so may a forked child.
void parallel_for(int64_t tasks, const std::function<void(int64_t)>& task);

}  // namespace moe::cpu
