#include "csrc/cpu/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>

namespace moe::cpu {
namespace {

constexpr int kMaxThreads = 1024;

// Long enough to bridge the gap between two matmuls of one token, since waking a sleeping thread
// takes as long as a small matmul.
constexpr std::chrono::microseconds kSpinTime{500};

int usable_cores() {
#if defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, int(std::thread::hardware_concurrency()));
}

int configured_threads() {
  const char* setting = std::getenv("MLX_MOE_THREADS");
  if (setting == nullptr || *setting == '\0') return usable_cores();
  char* end = nullptr;
  const long threads = std::strtol(setting, &end, 10);
  if (*end != '\0' || threads < 1 || threads > kMaxThreads) {
    throw std::invalid_argument("MLX_MOE_THREADS is '" + std::string(setting) +
                                "', but must be a whole number from 1 to " +
                                std::to_string(kMaxThreads) + ".");
  }
  return int(threads);
}

// Polls briefly, then gives the core to any other thread that wants it.
template <typename Condition>
bool poll(Condition done) {
  for (int i = 0; i < 32; ++i) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

class Job {
 public:
  Job(int64_t tasks, const std::function<void(int64_t)>& task) : tasks_(tasks), task_(task) {}

  void work() {
    try {
      for (int64_t index = next_++; index < tasks_; index = next_++) task_(index);
    } catch (...) {
      next_ = tasks_;
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  const int64_t tasks_;
  const std::function<void(int64_t)>& task_;
  std::atomic<int64_t> next_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
};

// The caller works too, and waits only for workers that have joined in. So a worker that is asleep
// or has no core delays nobody.
class Pool {
 public:
  // Returns false, having done nothing, if another caller has the pool.
  bool try_run(Job& job) {
    if (taken_.exchange(true)) return false;
    if (!started_) start_workers();
    job_ = &job;
    ++generation_;
    if (sleepers_ > 0) {
      // A worker holds the mutex from its last look at the generation until it sleeps.
      mutex_.lock();
      mutex_.unlock();
      wake_.notify_all();
    }
    job.work();
    job_ = nullptr;
    while (!poll([&] { return helpers_ == 0; })) continue;
    taken_ = false;
    return true;
  }

 private:
  void start_workers() {
    started_ = true;
    try {
      for (int i = 1; i < thread_count(); ++i) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The system allows no more threads. Those that started share the work.
    }
  }

  void serve() {
    for (uint64_t seen = 0;;) {
      await_job_after(seen);
      seen = generation_;
      ++helpers_;
      if (Job* job = job_) job->work();
      --helpers_;
    }
  }

  void await_job_after(uint64_t seen) {
    const auto posted = [&] { return generation_ != seen; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (poll(posted)) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, posted);
    --sleepers_;
  }

  std::atomic<bool> taken_{false};
  bool started_ = false;
  std::atomic<Job*> job_{nullptr};
  std::atomic<uint64_t> generation_{0};
  std::atomic<int> helpers_{0};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Never destroyed, so that exit cannot pull it from under a worker. A forked child has none of the
// workers, and perhaps a locked mutex, so it starts afresh.
Pool& pool() {
  static Pool* const current = new Pool;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { new (current) Pool; });
  return *current;
}

}  // namespace

int thread_count() {
  static const int count = configured_threads();
  return count;
}

void parallel_for(int64_t tasks, const std::function<void(int64_t)>& task) {
  Job job(tasks, task);
  if (tasks < 2 || thread_count() < 2 || !pool().try_run(job)) job.work();
  job.rethrow();
}

}  // namespace moe::cpu
