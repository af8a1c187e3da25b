// The processor traps each tile instruction, and a signal handler decodes its bytes and does its
// work. So the library's own machine code is what is tested. The rules are those of Intel's manual.
#include "tile_model.h"

#if defined(__x86_64__)
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>

namespace {

constexpr int kTiles = 8, kMostRows = 16, kMostRowBytes = 64;

struct Shapes {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

thread_local Shapes shapes;  // A palette of 0 means that there are none.
thread_local uint8_t tiles[kTiles][kMostRows][kMostRowBytes];
bool is_broken = false;

void require(bool holds, const char* rule) {
  if (holds) return;
  dprintf(STDERR_FILENO, "AMX refuses this: %s\n", rule);
  _exit(1);
}

struct Instruction {
  enum Prefix { kNone, k66, kF3, kF2 } prefix;
  int opcode, first, second, third;  // Registers: ModRM's reg and r/m, and VEX's vvvv.
  uint8_t* address = nullptr;        // Without the index.
  int64_t index = 0;
  int length = 5;

  explicit Instruction(const greg_t* registers) {
    const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
    require(code[0] == 0xC4 && (code[1] & 31) == 2 && !(code[2] & 0x84), "an unknown instruction");
    const int high = ~code[1], mode = code[4] >> 6;
    prefix = Prefix(code[2] & 3);
    opcode = code[3];
    first = (code[4] >> 3 & 7) | (high >> 4 & 8);
    second = (code[4] & 7) | (high >> 2 & 8);
    third = ~code[2] >> 3 & 15;
    if (mode == 3) return;
    constexpr int kOrder[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                              REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                              REG_R12, REG_R13, REG_R14, REG_R15};
    int base = second;
    if (base % 8 == 4) {
      const int byte = code[length++], scaled = (byte >> 3 & 7) | (high >> 3 & 8);
      if (scaled != 4) index = registers[kOrder[scaled]] << (byte >> 6);
      base = (byte & 7) | (base & 8);
    }
    require(mode != 0 || base % 8 != 5, "an address without a base, which this model cannot read");
    int32_t offset = mode == 1 ? int8_t(code[length]) : 0;
    if (mode == 2) std::memcpy(&offset, code + length, 4);
    length += mode * mode;
    address = reinterpret_cast<uint8_t*>(registers[kOrder[base]] + offset);
  }
};

void configure(const Shapes& given) {
  require(given.palette <= 1, "an unknown palette");
  require(given.start_row == 0 && std::ranges::count(given.reserved, 0) == 14, "a reserved byte");
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = given.rows[tile], bytes = given.row_bytes[tile];
    require(rows <= kMostRows && bytes <= kMostRowBytes, "a tile that is too large");
    require((rows == 0) == (bytes == 0), "a tile with only one size");
    require(tile < kTiles || rows == 0, "too many tiles");
  }
  shapes = given;
  std::memset(tiles, 0, sizeof(tiles));
}

void require_usable(int tile) {
  require(shapes.palette == 1, "tiles that are not configured");
  require(tile < kTiles && shapes.rows[tile] > 0, "a tile without a shape");
  require(shapes.row_bytes[tile] % 4 == 0, "rows that are not whole words");
}

void multiply(int sums, int left, int right, bool is_left_signed, bool is_right_signed) {
  for (const int tile : {sums, left, right}) require_usable(tile);
  require(sums != left && sums != right && left != right, "one tile as two operands");
  require(shapes.rows[sums] == shapes.rows[left] &&
              shapes.row_bytes[sums] == shapes.row_bytes[right] &&
              shapes.row_bytes[left] == 4 * shapes.rows[right],
          "shapes that do not match");
  for (int row = 0; row < shapes.rows[sums]; ++row) {
    int32_t totals[kMostRowBytes / 4];
    std::memcpy(totals, tiles[sums][row], sizeof(totals));
    for (int k = 0; k < shapes.row_bytes[left]; ++k) {
      for (int column = 0; column < shapes.row_bytes[sums] / 4; ++column) {
        const uint8_t a = tiles[left][row][k], b = tiles[right][k / 4][column * 4 + k % 4];
        totals[column] += (is_left_signed ? int8_t(a) : a) * (is_right_signed ? int8_t(b) : b);
      }
    }
    totals[0] += is_broken;
    std::memcpy(tiles[sums][row], totals, sizeof(totals));
  }
}

void run(const Instruction& given) {
  using enum Instruction::Prefix;
  const int tile = given.first;
  if (given.opcode == 0x49 && given.prefix == kNone) {  // ldtilecfg, or tilerelease.
    Shapes asked{};
    if (given.address) std::memcpy(&asked, given.address + given.index, sizeof(asked));
    return configure(asked);
  }
  if (given.opcode == 0x5E) {
    return multiply(tile, given.second, given.third, given.prefix >= kF3, given.prefix % 2);
  }
  require(given.opcode == 0x49 || given.opcode == 0x4B, "an unknown instruction");
  require_usable(tile);
  const bool stores = given.prefix == kF3;
  if (!stores) std::memset(tiles[tile], 0, sizeof(tiles[tile]));  // All that tilezero does.
  for (int row = 0; given.address && row < shapes.rows[tile]; ++row) {
    uint8_t *memory = given.address + row * given.index, *own = tiles[tile][row];
    std::memcpy(stores ? memory : own, stores ? own : memory, shapes.row_bytes[tile]);
  }
}

}  // namespace

void install_tile_model() {
  struct sigaction action{};
  action.sa_flags = SA_SIGINFO;
  action.sa_sigaction = [](int, siginfo_t*, void* context) {
    greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
    const Instruction instruction(registers);
    run(instruction);
    registers[REG_RIP] += instruction.length;
  };
  sigaction(SIGILL, &action, nullptr);
}

void break_tile_model() { is_broken = true; }

void misuse_tiles(int which) {
  Shapes asked{1, 0, {}, {64, 32, 64}, {16, 16, 8}};
  if (which == 1) asked.rows[0] = 17;
  if (which == 2) asked.rows[2] = 16;
  asm volatile("ldtilecfg %0" ::"m"(asked));
  if (which == 3) asm volatile("tilerelease");
  asm volatile("tdpbsud %tmm2, %tmm1, %tmm0");
}

#else
void install_tile_model() {}
void break_tile_model() {}
void misuse_tiles(int) {}
#endif
