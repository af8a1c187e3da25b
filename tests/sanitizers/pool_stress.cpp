// Several callers post jobs of seeded sizes, while workers fall asleep and the pool is resized.
// Some tasks throw, and some post jobs of their own.
#include <chrono>
#include <cstdlib>
#include <new>
#include <random>
#include <thread>
#include <vector>

#include "cpu/thread_pool.h"

void post_jobs(unsigned seed) {
  std::mt19937 random(seed);
  for (int job = 0; job < 1500; ++job) {
    std::vector<int> visits(random() % 70);  // Not atomic, so only the pool orders the accesses.
    const bool is_slow = random() % 200 == 0;
    const auto pause = [] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); };
    const bool is_nested = random() % 10 == 0, fails = visits.size() > 2 && random() % 10 == 0;
    bool has_failed = false;
    try {
      lowbit::parallel_for(visits.size(), [&](int64_t task) {
        if (is_slow) pause();
        if (fails && task % 3 == 2) throw std::bad_alloc();
        lowbit::parallel_for(is_nested ? 3 : 1, [&](int64_t inner) {
          if (inner == 0) ++visits[task];
        });
      });
    } catch (const std::bad_alloc&) {
      has_failed = true;
    }
    if (has_failed != fails) std::abort();
    for (const int count : visits) {
      if (count > 1 || (count == 0 && !fails)) std::abort();
    }
    if (random() % 100 == 0) pause();
    if (random() % 100 == 0) lowbit::set_thread_count(1 + random() % 6);
  }
}

int main() {
  lowbit::set_thread_count(4);
  std::vector<std::jthread> callers;
  for (unsigned seed = 0; seed < 3; ++seed) callers.emplace_back(post_jobs, seed);
}
