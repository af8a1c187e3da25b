// The codebooks that layouts name by number. All the weights of a type share one, for good.
#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "bindings/tensors.h"
#include "cpu/layout.h"

namespace lowbit {

class Codebooks {
 public:
  // An entry holds eight codes as a line of layout.h does, or with `has_halves` four.
  static void add(int64_t number, std::vector<uint32_t> entries, bool has_halves, bool has_signs) {
    Codebook book{nullptr, 0, has_halves, has_signs};
    while (size_t{256} << book.high_bits < entries.size()) book.high_bits += has_halves ? 1 : 2;
    require(number > 0 && book.high_bytes() <= 3, "a codebook needs a number, and fewer entries");
    const size_t count = std::max<size_t>(256, std::bit_ceil(entries.size()));
    entries.resize(256 << book.high_bits);  // So that any bits are an index.
    const std::lock_guard lock(mutex_);
    const auto [place, is_new] = all_.try_emplace(number, Held{book, entries, {}});
    Held& held = place->second;
    require(held.entries == entries, "codebook ", number, " has other entries already");
    if (!is_new) return;
    held.book.entries = held.entries.data();
    const auto is_narrow = [&](uint32_t entry) { return book.is_narrow(entry); };
    if (book.high_bytes() > 1 || !std::ranges::all_of(entries, is_narrow)) return;
    for (const int shift : {0, 16}) {
      for (size_t i = 0; i < count; ++i) held.narrow.push_back(book.narrowed(entries[i]) >> shift);
    }
    held.book.narrow_entries = held.narrow.data();
    held.book.narrow_count = count;
  }

  static Codebook find(int64_t number) {
    if (number == 0) return {};
    const std::lock_guard lock(mutex_);
    const auto found = all_.find(number);
    require(found != all_.end(), "layout's codebook is ", number,
            ", which is unknown. Pack the weight in this process");
    return found->second.book;
  }

 private:
  struct Held {
    Codebook book;
    std::vector<uint32_t> entries;
    std::vector<uint8_t> narrow;
  };

  static inline std::mutex mutex_;
  static inline std::map<int64_t, Held> all_;
};

}  // namespace lowbit
