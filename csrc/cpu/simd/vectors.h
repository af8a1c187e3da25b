// Expands a slab whose codes are vectors of a codebook (layout.h) into plain 4-bit codes in the
// cache. So every tile reads it as it reads any other table, and gives the same bits.
#pragma once

#include "cpu/simd/weight_slab.h"

#if defined(__AVX512VNNI__)
#include "cpu/isa/avx512_vbmi.h"
#endif

namespace lowbit::LOWBIT_ISA {

class ExpandedSlab : public WeightSlab {
 public:
  ExpandedSlab(const WeightSlab& stored, const Codebook& book) : WeightSlab(stored) {
    auto* expansion = book.has_halves ? expand<2> : expand<1>;
#if defined(__AVX512VNNI__)
    if (auto* faster = expansion_by_permutes(book)) expansion = faster;
#endif
    for (int p = 0; p < kBlockPanels; ++p) {
      if (p < panels) {
        prefetch_after<Prefetch::kSecondLevel>(groups[p], bytes);
        expansion(book, stored.codes[p], columns, lines_[p]);
      }
      codes[p] = lines_[std::min(p, panels - 1)];
    }
  }
  ExpandedSlab(const ExpandedSlab&) = delete;

 private:
  static constexpr int kOctets = kChunkColumns / 8;
  static constexpr int kRows = std::min(2 * kLanes, kPanelRows);
  using Shorts = uint16_t __attribute__((vector_size(2 * kRows)));
  using Bytes = uint8_t __attribute__((vector_size(kRows)));

  // The indices of a chunk, as [octet][part][row].
  template <int Parts, int HighBits>
  static LOWBIT_INLINE void read_indices(const uint8_t* chunk, uint16_t* to) {
    constexpr int kIndices = kOctets * Parts;
    constexpr uint16_t kMask = ((1 << HighBits) - 1) << 8;
    LOWBIT_UNROLL for (int row = 0; row < kPanelRows; row += kRows) {
      const auto bytes = [&](int index) {
        return __builtin_convertvector(load<Bytes>(chunk + index * kPanelRows + row), Shorts);
      };
      LOWBIT_UNROLL for (int i = 0; i < kIndices; ++i) {
        const int byte = kIndices + i * HighBits / 8, bit = i * HighBits % 8;
        Shorts highs = HighBits ? bytes(byte) << (8 - bit) : Shorts{};
        if (bit + HighBits > 8) highs |= bytes(byte + 1) << (16 - bit);
        store(to + i * kPanelRows + row, bytes(i) | (highs & kMask));
      }
    }
  }

  template <int Parts>
  static void expand(const Codebook& given, const uint8_t* chunk, int columns, uint8_t* to) {
    const Codebook book = given;  // The stores below could change it, for all the compiler knows.
    constexpr int kChunkIndices = kOctets * Parts * kPanelRows;
    uint16_t all[kSlabColumns / kChunkColumns * kChunkIndices];
    const int chunks = columns / kChunkColumns;
    with_constant<4>(book.high_bytes() + 1, [&](auto number) {
      for (int i = 0; i < chunks; ++i) {
        read_indices<Parts, (number - 1) * 2 / Parts>(chunk + i * book.chunk_bytes(),
                                                      all + i * kChunkIndices);
      }
    });
    const uint16_t* indices = all;
    for (int i = 0; i < chunks; ++i, indices += kChunkIndices, to += kOctets * kLineBytes) {
      chunk += book.chunk_bytes();
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        const Words signs = book.has_signs ? load<Words>(chunk - kLineBytes + lane * 4) : Words{};
        LOWBIT_UNROLL for (int octet = 0; octet < kOctets; ++octet) {
          Words line = signs << (kOctets - 1 - octet) & 0x88888888;
          LOWBIT_UNROLL for (int part = 0; part < Parts; ++part) {
            line |= gather(book.entries, indices + (octet * Parts + part) * kPanelRows + lane)
                    << part * 4;
          }
          store(to + octet * kLineBytes + lane * 4, line);
        }
      }
    }
  }

  alignas(kLineBytes) uint8_t lines_[kBlockPanels][kSlabColumns * kPanelRows / 2];
};

// Calls body(slab), with plain codes in place of any vectors.
template <class Codec, class Body>
LOWBIT_INLINE void with_plain_codes(const WeightSlab& slab, const Layout& layout,
                                    const Body& body) {
  if constexpr (requires { requires Codec::kHasTable; }) {
    if (layout.codebook.entries) return body(ExpandedSlab(slab, layout.codebook));
  }
  body(slab);
}

}  // namespace lowbit::LOWBIT_ISA
