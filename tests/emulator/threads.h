// CUDA's threads on a CPU: a fiber for each, one block at a time, in a schedule meant to lose
// races.
#pragma once

#include <cstdint>
#include <functional>

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;

void __syncthreads();

namespace emulator {

constexpr int kWarp = 32;

// What a lane shows to the rest of its warp.
struct Registers {
  float values[12];
};

void run(int64_t blocks, int threads, int shared_bytes, const std::function<void()>& kernel);
uint8_t* shared_memory();
const Registers* exchange(const Registers& mine);  // Returns those of all 32 lanes.

// A copy spoils its target at once and lands only when it is waited for, so both a missing wait and
// a stage that is refilled too early give NaNs.
void start_copy(void* to, const void* from);
void commit_copies();
void wait_for_copies(int in_flight);

}  // namespace emulator
