// Expands a slab whose codes are vectors of a codebook (layout.h) into plain 4-bit codes in the
// cache. So every tile reads it as it reads any other table, and gives the same bits.
#pragma once

#include "cpu/simd/weight_slab.h"

namespace lowbit::LOWBIT_ISA {

class ExpandedSlab : public WeightSlab {
 public:
  ExpandedSlab(const WeightSlab& stored, const Codebook& book) : WeightSlab(stored) {
    for (int p = 0; p < kBlockPanels; ++p) {
      if (p < panels) {
        prefetch_after<Prefetch::kSecondLevel>(groups[p], bytes);
        (book.has_halves ? expand<2> : expand<1>)(book, stored.codes[p], columns, lines_[p]);
      }
      codes[p] = lines_[std::min(p, panels - 1)];
    }
  }
  ExpandedSlab(const ExpandedSlab&) = delete;

 private:
  static constexpr int kOctets = kChunkColumns / 8;

  template <int Parts>
  static void expand(const Codebook& given, const uint8_t* chunk, int columns, uint8_t* to) {
    const Codebook book = given;  // The stores below could change it, for all the compiler knows.
    const uint32_t high_mask = ((1 << book.high_bits) - 1) << 8;
    for (int column = 0; column < columns; column += kChunkColumns) {
      LOWBIT_UNROLL for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        const uint8_t* rest = chunk + Parts * kLineBytes;
        Words highs{}, signs{};
        if (book.has_signs) signs = load<Words>(rest + book.high_bytes() * kPanelRows + lane * 4);
        for (int byte = book.high_bytes() - 1; byte >= 0; --byte) {
          highs = (highs | Words(load_u8(rest + byte * kPanelRows + lane))) << 8;
        }
        LOWBIT_UNROLL for (int octet = 0; octet < kOctets; ++octet) {
          Words line = signs << (kOctets - 1 - octet) & 0x88888888;
          LOWBIT_UNROLL for (int part = 0; part < Parts; ++part) {
            const Words lows = load<Words>(chunk + part * kLineBytes + lane * 4);
            const Words index = (lows >> octet * 8 & 0xFF) | (highs & high_mask);
            line |= gather(book.entries, index) << part * 4;
            highs >>= book.high_bits;
          }
          store(to + octet * kLineBytes + lane * 4, line);
        }
      }
      chunk += book.chunk_bytes();
      to += kOctets * kLineBytes;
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
