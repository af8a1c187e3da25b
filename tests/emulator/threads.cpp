#include "threads.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

Index threadIdx, blockIdx;

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 128 << 10, kCopyBytes = 16;
constexpr uint8_t kPoison = 0xff;  // A NaN in every float type.

struct Barrier {
  int arrived = 0;
  unsigned rounds = 0;
};

struct Copy {
  void* to;
  const void* from;
  int commit;
};

struct Thread {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  bool is_done;
  const Barrier* barrier;
  unsigned round;
  std::vector<Copy> copies;
  int commits;

  bool can_run() const { return !is_done && (!barrier || barrier->rounds != round); }
};

struct Warp {
  Barrier barrier;
  Registers shown[2][kWarp];  // The fastest lane is at most one exchange ahead.
};

struct Block {
  int threads;
  const std::function<void()>* kernel;
  std::vector<uint8_t> shared;
  Barrier barrier;
  Warp warps[kMaxThreads / kWarp];
} block;

ucontext_t scheduler;
std::vector<Thread> threads(kMaxThreads);

Thread& current() { return threads[threadIdx.x]; }

[[noreturn]] void fail(const char* fault) {
  std::fprintf(stderr, "emulated GPU: %s, in block %u\n", fault, blockIdx.x);
  std::abort();
}

void wait_at(Barrier& barrier, int expected) {
  current().barrier = &barrier;
  current().round = barrier.rounds;
  if (++barrier.arrived == expected) barrier = {0, barrier.rounds + 1};
  swapcontext(&current().context, &scheduler);
}

void thread_main() {
  (*block.kernel)();
  if (!current().copies.empty()) fail("a thread ended with copies in flight");
  current().is_done = true;
}

void reset(Thread& thread) {
  getcontext(&thread.context);
  thread.context.uc_stack = {thread.stack.get(), 0, kStackBytes};
  thread.context.uc_link = &scheduler;
  makecontext(&thread.context, thread_main, 0);
  thread.context.uc_stack = {};  // Or AddressSanitizer clears the stack's shadow on each switch.
  thread.is_done = false;
  thread.barrier = nullptr;
  thread.commits = 0;
}

// Each warp runs as far as it can before the next one starts.
bool run_each_warp(bool is_reversed) {
  bool any_ran = false;
  for (int first = 0; first < block.threads; first += kWarp) {
    for (bool ran = true; ran; any_ran |= ran) {
      ran = false;
      for (int i = first; i < first + kWarp; ++i) {
        threadIdx.x = is_reversed ? block.threads - 1 - i : i;
        if (!current().can_run()) continue;
        swapcontext(&scheduler, &current().context);
        ran = true;
      }
    }
  }
  return any_ran;
}

}  // namespace

void run(int64_t blocks, int thread_count, int shared_bytes, const std::function<void()>& kernel) {
  if (thread_count % kWarp != 0 || thread_count > kMaxThreads) fail("a bad number of threads");
  for (int64_t index = blocks - 1; index >= 0; --index) {
    blockIdx.x = index;
    block = {thread_count, &kernel, std::vector<uint8_t>(shared_bytes, kPoison), {}, {}};
    std::for_each_n(threads.begin(), thread_count, reset);
    while (run_each_warp(index % 2)) continue;
    if (!std::all_of(&threads[0], &threads[0] + thread_count, std::mem_fn(&Thread::is_done))) {
      fail("a barrier or warp instruction that not all its threads reach");
    }
  }
}

uint8_t* shared_memory() { return block.shared.data(); }

const Registers* exchange(const Registers& mine) {
  Warp& warp = block.warps[threadIdx.x / kWarp];
  Registers* shown = warp.shown[warp.barrier.rounds % 2];
  shown[threadIdx.x % kWarp] = mine;
  wait_at(warp.barrier, kWarp);
  return shown;
}

void start_copy(void* to, const void* from) {
  if ((uintptr_t(to) | uintptr_t(from)) % kCopyBytes != 0) fail("a misaligned copy");
  if (uintptr_t(to) - uintptr_t(shared_memory()) >= block.shared.size()) {
    fail("a copy to outside shared memory");
  }
  std::memset(to, kPoison, kCopyBytes);
  current().copies.push_back({to, from, current().commits});
}

void commit_copies() { ++current().commits; }

void wait_for_copies(int in_flight) {
  std::erase_if(current().copies, [&](const Copy& copy) {
    const bool lands = copy.commit < current().commits - in_flight;
    if (lands) std::memcpy(copy.to, copy.from, kCopyBytes);
    return lands;
  });
}

}  // namespace emulator

void __syncthreads() { emulator::wait_at(emulator::block.barrier, emulator::block.threads); }
