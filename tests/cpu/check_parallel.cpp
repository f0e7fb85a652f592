// Checks the promises of csrc/cpu/parallel.h, and prints the number of threads.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <thread>
#include <vector>

#include "csrc/cpu/parallel.h"

namespace {

using moe::cpu::parallel_for;
using moe::cpu::thread_count;

bool runs_each_task_once() {
  for (int tasks = 0; tasks < 300; ++tasks) {
    std::vector<int> runs(tasks);
    parallel_for(tasks, [&](int64_t index) { ++runs[index]; });
    if (std::count(runs.begin(), runs.end(), 1) != tasks) return false;
  }
  return true;
}

// No task can end until every thread holds one, so a worker that never wakes hangs this.
void meet_every_thread() {
  std::atomic<int> arrived = 0;
  parallel_for(thread_count(), [&](int64_t) {
    ++arrived;
    while (arrived < thread_count()) std::this_thread::yield();
  });
}

bool passes_exceptions_on() {
  try {
    parallel_for(100, [](int64_t index) {
      if (index % 7 == 3) throw std::range_error("planted");
    });
  } catch (const std::range_error&) {
    return runs_each_task_once();
  }
  return false;
}

bool serves_concurrent_and_nested_callers() {
  std::atomic<int> passed = 0;
  const auto call = [&] { parallel_for(3, [&](int64_t) { passed += runs_each_task_once(); }); };
  std::thread first(call), second(call);
  call();
  first.join();
  second.join();
  return passed == 9;
}

bool serves_a_forked_child() {
  const pid_t child = fork();
  if (child == 0) {
    meet_every_thread();
    _exit(runs_each_task_once() ? 0 : 1);
  }
  int status = 1;
  return waitpid(child, &status, 0) == child && status == 0;
}

bool report(bool passed, const char* name) {
  if (!passed) std::printf("failed: %s\n", name);
  return passed;
}

}  // namespace

int main() try {
  meet_every_thread();
  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // Lets the workers fall asleep.
  meet_every_thread();
  const bool passed = report(runs_each_task_once(), "each task once") &&
                      report(passes_exceptions_on(), "exceptions") &&
                      report(serves_concurrent_and_nested_callers(), "concurrent callers") &&
                      report(serves_a_forked_child(), "fork");
  std::printf("%d threads\n", thread_count());
  return passed ? 0 : 1;
} catch (const std::invalid_argument& error) {
  std::puts(error.what());
  return 2;
}
