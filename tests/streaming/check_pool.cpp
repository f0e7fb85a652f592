// Two threads share a pool of the least size. Each has a stream of its own, on which launches read
// their experts while the next are fetched. Usage: check_pool FILE STEPS
#include <cstdio>
#include <fstream>
#include <numeric>
#include <random>

#include "csrc/cache/pool.h"
#include "mlx/threadpool.h"

using namespace moe::cache;

constexpr int kLayers = 2, kExperts = 16, kTopK = 2, kBytes = 600, kHeader = 13;

char byte_of(int layer, int expert, int at) { return char(layer * 101 + expert * 7 + at); }

int main(int, char** arguments) {
  {
    std::ofstream out(arguments[1]);
    out << std::string(kHeader, ' ');
    for (int i = 0; i < kLayers * kExperts * kBytes; i++) {
      out.put(byte_of(i / kBytes / kExperts, i / kBytes % kExperts, i % kBytes));
    }
  }
  File file(arguments[1]);
  std::vector<char> memory(2 * kTopK * kBytes + Pool::kSlack);
  Pool pool(memory.data(), 2 * kTopK * kBytes, std::make_shared<Counters>());
  for (int layer = 0; layer < kLayers; layer++) {
    Field field{1, kBytes};
    for (int expert = 0; expert < kExperts; expert++) {
      field.extents.push_back({{&file, kHeader + (layer * kExperts + expert) * kBytes, kBytes}});
    }
    pool.add(kExperts, {field});
  }

  std::atomic<int> wrong = 0;
  const auto work = [&](int seed) {
    std::mt19937 random(seed);
    ThreadPool stream(1);
    for (int step = std::atoi(arguments[2]); step > 0; step--) {
      const int layer = step % kLayers;
      Group experts(kExperts);
      std::iota(experts.begin(), experts.end(), 0);
      std::shuffle(experts.begin(), experts.end(), random);
      experts.resize(step % 8 == 0 ? 11 : 1 + random() % (2 * kTopK));
      const std::lock_guard lock(pool.mutex);
      const std::vector<Group> groups = pool.divide(layer, experts);
      pool.run(layer, 1, groups, [&](size_t index, const std::vector<int>& places) -> Wait {
        const auto launch = [&, layer, places, group = groups[index]] {
          std::this_thread::sleep_for(std::chrono::microseconds(200));
          for (const int expert : group) {
            const char* bytes = &memory[places[expert] * kBytes];
            for (int at = 0; at < kBytes; at++) {
              if (bytes[at] != byte_of(layer, expert, at)) wrong++;
            }
          }
        };
        return [done = stream.enqueue(launch).share()] { done.wait(); };
      });
    }
  };
  std::thread other(work, 1);
  work(2);
  other.join();
  std::printf("%d wrong bytes, %lld misses\n", wrong.load(), (long long)pool.counters().misses);
  return wrong != 0;
}
