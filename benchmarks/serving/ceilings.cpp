// Prints what this machine's threads can do at most: bytes read a second, then int8 operations.
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "cpu/simd/vector.h"

namespace lowbit::LOWBIT_ISA {

constexpr int64_t kBytes = 1 << 30;
constexpr int kPasses = 4, kSums = kLanes == 8 ? 6 : 12;
constexpr int64_t kChunks = 10'000'000;

template <class Work>
double seconds_on(int threads, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  {
    std::vector<std::jthread> workers;
    for (int i = 0; i < threads; ++i) workers.emplace_back(work, i);
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void consume(Ints value) { asm volatile("" : : "m"(value)); }

template <int Streams, int PrefetchBytes = 0>
double bytes_a_second(const char* memory, int threads) {
  // An odd number of lines, or the streams would fight over cache sets.
  const int64_t length = ((kBytes / threads / Streams / kLineBytes - 1) | 1) * kLineBytes;
  const double seconds = seconds_on(threads, [&](int thread) {
    Ints sum{};
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* first = memory + thread * Streams * length;
      for (int64_t i = 0; i < length; i += kLineBytes) {
        LOWBIT_UNROLL for (int s = 0; s < Streams; ++s) {
          const char* line = first + s * length + i;
          if (PrefetchBytes) __builtin_prefetch(line + PrefetchBytes, 0, 2);
          sum ^= load<Ints>(line);
        }
      }
      consume(sum);
    }
  });
  return length * Streams * threads * kPasses / seconds;
}

// Products of 4-bit codes that never leave the registers, and are never scaled.
double operations_a_second(int threads) {
  const double seconds = seconds_on(threads, [](int) {
    DotSum<4, kQuadsPerChunk> sums[kSums] = {};
    Ints codes{};
    for (int64_t chunk = 0; chunk < kChunks; ++chunk) {
      LOWBIT_UNROLL for (int quad = 0; quad < kQuadsPerChunk; ++quad) {
        LOWBIT_UNROLL for (auto& sum : sums) {
#if defined(__x86_64__)
          asm volatile("" : "+v"(codes));
#else
          asm volatile("" : "+w"(codes));
#endif
          sum.add(codes, codes, quad);
        }
      }
    }
    LOWBIT_UNROLL for (auto& sum : sums) consume(sum.total);
  });
  return 2.0 * threads * kChunks * kSums * kChunkColumns * kLanes / seconds;
}

}  // namespace lowbit::LOWBIT_ISA

int main(int, char** arguments) {
  using namespace lowbit::LOWBIT_ISA;
  const int threads = std::atoi(arguments[1]);
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, kBytes));
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kBytes);
  const double bandwidth =
      std::max({bytes_a_second<2>(memory, threads), bytes_a_second<6>(memory, threads),
                bytes_a_second<4>(memory, threads), bytes_a_second<8>(memory, threads),
                bytes_a_second<1, 3072>(memory, threads), bytes_a_second<4, 3072>(memory, threads),
                bytes_a_second<8, 1024>(memory, threads)});
  std::printf("%g %g\n", bandwidth, operations_a_second(threads));
}
