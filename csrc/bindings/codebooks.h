// The codebooks that layouts name by number. All the weights of a type share one, for good.
#pragma once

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
    entries.resize(256 << book.high_bits);  // So that any bits are an index.
    const std::lock_guard lock(mutex_);
    const auto [place, is_new] = all_.try_emplace(number, book, entries);
    require(place->second.second == entries, "codebook ", number, " has other entries already");
    place->second.first.entries = place->second.second.data();
  }

  static Codebook find(int64_t number) {
    if (number == 0) return {};
    const std::lock_guard lock(mutex_);
    const auto found = all_.find(number);
    require(found != all_.end(), "layout's codebook is ", number,
            ", which is unknown. Pack the weight in this process");
    return found->second.first;
  }

 private:
  static inline std::mutex mutex_;
  static inline std::map<int64_t, std::pair<Codebook, std::vector<uint32_t>>> all_;
};

}  // namespace lowbit
