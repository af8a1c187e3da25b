#include "cpu/kernel_table.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace lowbit {

// clang-format off
namespace generic { extern const KernelTable table; }
namespace avx2 { extern const KernelTable table; }
namespace avx_vnni { extern const KernelTable table; }
namespace avx512_vnni { extern const KernelTable table; }
namespace neon_dot { extern const KernelTable table; }
// clang-format on

namespace {

struct Isa {
  const char* name;
  const KernelTable* table;
};

std::vector<Isa> detect() {
  std::vector<Isa> found{{"generic", &generic::table}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with these two has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({"avx2", &avx2::table});
  if (unsigned a, b, c, d; __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI) {
    found.push_back({"avx_vnni", &avx_vnni::table});
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back({"avx512_vnni", &avx512_vnni::table});
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon_dot", &neon_dot::table});
#endif
  return found;
}

bool is_zen_5() {
#if defined(__x86_64__)
  constexpr unsigned kFamily = 0x1A;
  __builtin_cpu_init();
  if (unsigned a, b, c, d; __builtin_cpu_is("amd") && __get_cpuid(1, &a, &b, &c, &d)) {
    return (a >> 8 & 0xF) + (a >> 20 & 0xFF) == kFamily;
  }
#endif
  return false;
}

Isa active = detect().back();
bool one_stream = is_zen_5();  // There, four streams reach a sixth less of the bandwidth.

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : detect()) names.push_back(isa.name);
  return names;
}

std::string active_isa() { return active.name; }

void select_isa(const std::string& name) {
  for (const Isa& isa : detect()) {
    if (name == isa.name) {
      active = isa;
      return;
    }
  }
  throw std::invalid_argument("This CPU cannot run the instruction set " + name);
}

const KernelTable& kernels() { return *active.table; }

bool reads_one_stream() { return one_stream; }
void set_reads_one_stream(bool one) { one_stream = one; }

}  // namespace lowbit
