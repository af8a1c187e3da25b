// Reads a latent cache. Its keys serve every head, so a panel of them is widened to fp32 once.
#pragma once

#include "cpu/attention.h"
#include "cpu/simd/codecs.h"

namespace lowbit::LOWBIT_ISA {

// An e4m3 value comes out kE4M3Unit times too small.
template <CacheType Type>
LOWBIT_INLINE Floats load_cached(const char* from) {
  if constexpr (is_fp8(Type)) {
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    const Halves codes = __builtin_convertvector(load<Bytes>(from), Halves) << 8;
    return from_f16(Type == CacheType::kE4M3 ? e4m3_as_f16(codes) : codes);
  } else {
    return load_floats<DType(Type)>(from);
  }
}

template <class Body>
LOWBIT_INLINE void with_cache_type(CacheType type, const Body& body) {
  with_constant<int(CacheType::kE5M2) + 1>(int(type) + 1, [&](auto number) {
    body(std::integral_constant<CacheType, CacheType(number - 1)>{});
  });
}

inline void widen_latent(const char* from, CacheType stored, int size, float* to) {
  with_cache_type(stored, [&](auto type) {
    const auto read = [&](const char* bytes) {
      const Floats values = load_cached<type>(bytes);
      return type == CacheType::kE4M3 ? values * kE4M3Unit : values;
    };
    int i = 0;
    for (; i + kLanes <= size; i += kLanes) store(to + i, read(from + i * size_of(type)));
    if (i == size) return;
    char tail[sizeof(Floats)] = {};
    std::memcpy(tail, from + i * size_of(type), (size - i) * size_of(type));
    store(to + i, read(tail));
  });
}

// kKeyPanel latents, in the two orders that a page of keys and values has.
struct LatentPanel {
  alignas(kLineBytes) float values[kKeyPanel * (kMaxHeadSize + kKeyPanel)];  // [key][stride]
  alignas(kLineBytes) float keys[kMaxHeadSize * kKeyPanel];                  // [element][key]

  // An odd number of lines, so that the rows do not share cache sets.
  static int stride(const PagedCache& cache) {
    return round_up(cache.key_size, kKeyPanel) | kKeyPanel;
  }

  // Takes the keys from `first` on. One outside [begin, end) may be unwritten, and is replaced by
  // a neighbour. `latent_at(key)` must hold up to `last_end`, as far as this looks ahead.
  template <class LatentAt>
  void fill(const PagedCache& cache, const LatentAt& latent_at, int32_t first, int32_t begin,
            int32_t end, int32_t last_end) {
    const int size = cache.key_size, step = stride(cache), bytes = size * size_of(cache.type);
    for (int key = 0; key < kKeyPanel; ++key) {
      const char* next = latent_at(std::clamp(first + key + kKeyPanel, begin, last_end - 1));
      for (int byte = 0; byte < bytes; byte += kLineBytes) __builtin_prefetch(next + byte, 0, 2);
      const char* own = latent_at(std::clamp(first + key, begin, end - 1));
      widen_latent(own, cache.type, size, values + key * step);
    }
    for (int element = 0; element < size; element += kLanes) {
      for (int key = 0; key < kKeyPanel; key += kLanes) {
        Ints square[kLanes];
        repeat<kLanes>([&](int i) { square[i] = load<Ints>(values + (key + i) * step + element); });
        transpose(square);
        repeat<kLanes>([&](int i) { store(keys + (element + i) * kKeyPanel + key, square[i]); });
      }
    }
  }
};

// Tile: kFloatTileTokens heads by a panel of keys. The heads are summed in their order.
inline void score_keys(const IndexQuery& query, int32_t begin, int32_t end, float* scores) {
  const PagedCache& cache = query.cache;
  const auto latent_at = [&](int32_t key) {
    return cache.value(query.blocks[key / cache.block_size], 0, key % cache.block_size);
  };
  LatentPanel panel;
  for (int32_t first = begin; first < end; first += kKeyPanel) {
    panel.fill(cache, latent_at, first, begin, end, end);
    Floats totals[kPanelVectors] = {};
    for (int head = 0; head < query.heads; head += kFloatTileTokens) {
      const int count = std::min(kFloatTileTokens, query.heads - head);
      with_constant<kFloatTileTokens>(count, [&](auto rows) {
        Floats sums[rows][kPanelVectors] = {};
        accumulate(
            sums, query.values + head * cache.key_size, cache.key_size, cache.key_size,
            [&](int k, int v) { return load<Floats>(panel.keys + k * kKeyPanel + v * kLanes); });
        repeat<rows>([&](int r) {
          const Floats weight = splat(query.weights[head + r]);
          repeat<kPanelVectors>(
              [&](int v) { totals[v] = fma(max(sums[r][v], Floats{}), weight, totals[v]); });
        });
      });
    }
    std::memcpy(scores + first, totals, std::min(kKeyPanel, end - first) * sizeof(float));
  }
}

}  // namespace lowbit::LOWBIT_ISA
