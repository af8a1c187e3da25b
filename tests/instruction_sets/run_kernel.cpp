// Runs one kernel without torch, and prints the instruction set. The arguments are the kernel's
// name, then numbers and files of raw elements. Results are written into those files.
// "matrix_unit" before the name makes every product that can use that unit do so.
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdio>
#include <filesystem>

#include "cpu/dequantize.h"
#include "cpu/indexer.h"
#include "cpu/latent.h"
#include "cpu/linear.h"
#include "cpu/matrix_unit.h"
#include "cpu/moe.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"
#include "tile_model.h"

namespace lowbit {

#if defined(ONLY_ISA)
#define QUOTED(name) #name
#define NAME_OF(macro) QUOTED(macro)
namespace ONLY_ISA {
extern const KernelTable table;
}
const KernelTable& kernels() { return ONLY_ISA::table; }
std::string active_isa() { return NAME_OF(ONLY_ISA); }
bool reads_one_stream() { return false; }
#endif

namespace {

char** next_argument;

template <class Number = int>
Number number() {
  return Number(std::stod(*next_argument++));
}

template <class Element = float>
Element* file() {
  const char* path = *next_argument++;
  return static_cast<Element*>(mmap(nullptr, std::filesystem::file_size(path),
                                    PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0));
}

// Unlike a call's arguments, the elements of a list in braces are evaluated in order.
Rows rows() { return {file(), DType(number()), number()}; }
Heads heads() { return {rows(), number()}; }

Sequences sequences() {
  return {number(), file<int32_t>(), file<int32_t>(), file<int32_t>(), number()};
}

PagedCache cache() {
  return {
      file<char>(), CacheType(number()), number(), number(), number(), number(), number(), number(),
      number(),     number<bool>()};
}

Codebook codebook() {
  if (!number<bool>()) return {};
  return {file<uint32_t>(), number(), number<bool>(), number<bool>()};
}

PackedWeight weight() {
  return {{number(), number(), number(), Code(number()), number(), number(), ScaleType(number()),
           number<bool>(), number(), number<bool>(), ScaleType(number()), codebook()},
          file<uint8_t>()};
}

void run_linear() {
  const PackedWeight packed = weight();
  const Rows x = rows(), bias = rows(), out = rows();
  const int tokens = number();
  const bool int8 = number<bool>() && packed.layout.is_integer();
  void* slabs = scratch(Activations::bytes(packed.layout, tokens, int8));
  linear(packed, x, bias, {slabs, tokens, int8}, out);
}

void run_dequantize() {
  const PackedWeight packed = weight();
  dequantize(packed, rows());
}

void run_attention() {
  attend({.query = heads(),
          .out = heads(),
          .sequences = sequences(),
          .heads = number(),
          .cache = cache(),
          .scale = number<float>(),
          .soft_cap = number<float>(),
          .window = number(),
          .alibi_slopes = file(),
          .sinks = file()});
}

void run_transposed() {
  const PackedWeight packed = weight();
  const Rows x = rows(), out = rows();
  linear_transposed(packed, x, number(), out);
}

void run_experts() {
  Mixture mixture{{}, rows(), rows(), number(), number(), Nonlinearity::kSilu, true};
  while (*next_argument) {
    mixture.experts.push_back({weight(), weight(), weight(), {}, {}});
    const float* shares = file();
    for (int64_t token = 0; token < mixture.tokens; ++token) {
      if (shares[token] != 0) mixture.experts.back().routes.push_back({token, shares[token]});
    }
  }
  mix_experts(mixture);
}

void run_latent() {
  LatentAttention layer{
      {heads(), heads(), sequences(), number(), cache(), number<float>(), 0, 0, nullptr, nullptr},
      {},
      false,
      false,
      number(),
      number(),
      file<int32_t>()};
  while (*next_argument) layer.heads.push_back({weight(), weight()});
  attend_to_latents(layer);
}

void run_indexer() {
  choose_keys({cache(), number(), number(), heads(), rows(), sequences(), rows()});
}

void run_recurrence() {
  const Recurrence layer{Rule(number()), number(), number(), number(), number(),   file(),
                         rows(),         rows(),   rows(),   rows(),   sequences()};
  recur(layer, {file<int32_t>(), size_t(layer.sequences.count)});
}

void run_on_vectors(const std::string& kernel) {
  const int count = number();
  const float* x = file();
  float* out = file();
  if (kernel == "exponentiate") kernels().exponentiate(x, count, number<float>(), out);
  if (kernel == "activate") kernels().activate(kNonlinearities.at(*next_argument), x, count, out);
  if (kernel == "plain") kernels().multiply_plain(rows(), count, x, out);
}

void run_row() {
  const auto start_of = [](int space) { return Place{Space(space), 0}; };
  const RowInstruction instruction{
      RowOp(number()), start_of(2), {{number(), {start_of(0), false}, {start_of(1), false}}}};
  kernels().run_row(instruction, {{file(), file(), file()}});
}

void run_race() {
  if (number<bool>()) break_tile_model();
  *file<int32_t>() = race(32).has_same_bits;
}

void run_choice() {
  use_matrix_unit_where_it_wins();
  *file<int32_t>() = matrix_unit_groups();
}

}  // namespace
}  // namespace lowbit

int main(int, char** arguments) {
  using namespace lowbit;
  next_argument = arguments + 1;
  if (*next_argument == std::string("matrix_unit")) {
    ++next_argument;
    if (!ask_for_matrix_unit()) install_tile_model();
    set_matrix_unit_groups(~0);
  }
  const std::string kernel = *next_argument++;
  set_thread_count(3);
  if (kernel == "linear") run_linear();
  if (kernel == "transposed") run_transposed();
  if (kernel == "experts") run_experts();
  if (kernel == "latent") run_latent();
  if (kernel == "indexer") run_indexer();
  if (kernel == "dequantize") run_dequantize();
  if (kernel == "attention") run_attention();
  if (kernel == "recurrence") run_recurrence();
  if (kernel == "exponentiate" || kernel == "activate" || kernel == "plain") run_on_vectors(kernel);
  if (kernel == "row") run_row();
  if (kernel == "race") run_race();
  if (kernel == "choice") run_choice();
  if (kernel == "misuse") misuse_tiles(number());
  std::puts(active_isa().c_str());
}
