#include "cpu/matrix_unit.h"

#include <algorithm>
#include <chrono>
#include <random>
#include <vector>

#include "cpu/kernel_table.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace lowbit {
namespace {

int groups_taken = 0;

// One block of a made-up product in four bits.
class Race {
 public:
  explicit Race(int group_size)
      : layout_{kBlockRows, kColumns, kColumns, Code::kInteger,  4, group_size, ScaleType::kE4M3,
                true,       0,        false,    ScaleType::kNone},
        bytes_(layout_.bytes()),
        inputs_(kTokens * kColumns / kSlabColumns) {
    std::minstd_rand random;
    std::ranges::generate(bytes_, [&] { return random() >> 8; });
    for (int row = 0; row < kBlockRows; ++row) {
      const int64_t scales = layout_.panel_offset(row / kPanelRows) + layout_.row_scales_offset();
      store(&bytes_[scales + row % kPanelRows * sizeof(float)], 1.0f);
    }
    std::vector<float> values(kColumns + kTokens);
    std::ranges::generate(values, [&] { return float(random() % 255) - 127; });
    for (int token = 0; token < kTokens; ++token) {
      kernels().prepare(weight(), &values[token], DType::kF32, activations(), token);
    }
  }

  RaceResult run() {
    std::vector<float> of_vectors(kTokens * kBlockRows), of_matrices(of_vectors);
    // The best of several rounds, since a unit that has been idle starts slowly.
    double vector_seconds = 1e9, matrix_seconds = 1e9;
    const auto end = Clock::now() + std::chrono::milliseconds(1);
    do {
      vector_seconds = std::min(vector_seconds, seconds(false, of_vectors));
      matrix_seconds = std::min(matrix_seconds, seconds(true, of_matrices));
    } while (of_matrices == of_vectors && Clock::now() < end);
    return {of_matrices == of_vectors, vector_seconds / matrix_seconds};
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int kTokens = 96, kColumns = 1024;

  PackedWeight weight() const { return {layout_, bytes_.data()}; }
  Activations activations() { return {inputs_.data(), kTokens, true}; }

  double seconds(bool uses_matrix_unit, std::vector<float>& result) {
    const Rows out{result.data(), DType::kF32, kBlockRows};
    const auto start = Clock::now();
    kernels().multiply(weight(), activations(),
                       {0, 1, kBlockPanels, 0, kTokens, {}, out, uses_matrix_unit});
    return std::chrono::duration<double>(Clock::now() - start).count();
  }

  const Layout layout_;
  std::vector<uint8_t> bytes_;
  std::vector<Int8Slab> inputs_;
};

}  // namespace

std::string matrix_unit_name() {
#if defined(__x86_64__)
  constexpr unsigned kTilesAndInt8 = 3 << 24;
  unsigned a, b, c, d;
  const bool has_amx = __get_cpuid_count(7, 0, &a, &b, &c, &d) && !(~d & kTilesAndInt8);
  return has_amx && active_isa() == "avx512_vnni" ? "amx" : "";
#elif defined(__aarch64__)
  constexpr unsigned long kI8mm = 1 << 13;
  return getauxval(AT_HWCAP2) & kI8mm && active_isa() == "neon_dot" ? "neon_i8mm" : "";
#else
  return "";
#endif
}

bool ask_for_matrix_unit() {
#if defined(__x86_64__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return !matrix_unit_name().empty();
#endif
}

RaceResult race(int group_size) { return Race(group_size).run(); }

void use_matrix_unit_where_it_wins() {
  constexpr double kLeastGain = 1.05;
  groups_taken = 0;
  if (!ask_for_matrix_unit()) return;
  for (int size = kMinGroupSize; size <= kMaxGroupSize; size *= 2) {
    const RaceResult result = race(size);
    if (result.has_same_bits && result.gain > kLeastGain) groups_taken |= size;
  }
}

int matrix_unit_groups() { return groups_taken; }
void set_matrix_unit_groups(int sizes) { groups_taken = sizes; }

}  // namespace lowbit
