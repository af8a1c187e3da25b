// Cuts attention into enough tasks for all threads. No cut changes a bit of the result.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/attention.h"
#include "cpu/scratch.h"

namespace lowbit {

class AttentionTasks {
 public:
  struct Merge {
    AttentionTile tile;
    int row;
  };

  std::vector<AttentionTile> tiles;
  std::vector<Merge> merges;  // Of the rows whose keys several tiles share, once those have run.

  // Its partial sums are valid until this thread makes another.
  AttentionTasks(const Attention& attention, int threads)
      : attention_(attention), threads_(threads), cuts_(attention.sequences.count) {
    // Large tiles share each key among more rows. So they shrink to a few tokens' worth, then the
    // keys are shared out, and only then the heads that read the same keys.
    const int64_t all_rows = rows_before(cuts_.size()) * attention.cache.heads;
    const int few_rows = attention.cache.is_latent ? kMaxTileRows : kFewRows;  // Tiles widen those.
    while (tile_rows_ > few_rows && all_rows / tile_rows_ < 2 * threads) tile_rows_ /= 2;
    while (cut_keys() < kFewestTasks * threads && threads > 1 && tile_rows_ > 1) {
      tile_rows_ = tile_rows_ == kFewRows ? 4 : tile_rows_ / 2;
    }
    thread_local Scratch memory;
    float* partials = static_cast<float*>(memory.take(partial_floats_ * sizeof(float)));
    for (int head = 0; head < attention.cache.heads; ++head) {
      for (int64_t sequence = cuts_.size(); sequence-- > 0;) add_tiles(sequence, head, partials);
    }
  }

 private:
  static constexpr int kFewRows = 12;
  static constexpr int kFewestTasks = 2, kWantedTasks = 4;  // For each thread.
  static constexpr int64_t kMostPartialFloats = 16 << 20;

  struct Cut {
    int64_t rows;  // For each cached head.
    int32_t first_segment, segments;
    int32_t pieces;  // The tasks that share one tile's segments.
  };

  int64_t rows_before(int64_t sequence) const {
    return int64_t{attention_.sequences.query_starts[sequence]} * attention_.group();
  }

  Cut uncut(int64_t sequence) const {
    const int64_t rows = rows_before(sequence + 1) - rows_before(sequence);
    const int32_t length = attention_.sequences.lengths[sequence];
    const int64_t position = length - rows / attention_.group(), window = attention_.window;
    const int32_t first = window ? std::max<int64_t>(0, position + 1 - window) / kSegmentKeys : 0;
    return {rows, first, int32_t(ceil_div(length, kSegmentKeys)) - first, 1};
  }

  // Returns the number of tasks, less those that a segment with few keys would leave nearly empty.
  int64_t cut_keys() {
    const int heads = attention_.cache.heads;
    int64_t work = 1, tasks = 0;
    for (size_t sequence = 0; sequence < cuts_.size(); ++sequence) {
      const Cut& cut = cuts_[sequence] = uncut(sequence);
      work += cut.rows * heads * cut.segments;
    }
    partial_floats_ = 0;
    for (Cut& cut : cuts_) {
      const int64_t own_tiles = ceil_div(cut.rows, tile_rows_) * heads;
      const int64_t tile_work = std::min<int64_t>(cut.rows, tile_rows_) * cut.segments;
      const int64_t floats = cut.rows * heads * cut.segments * attention_.partial_floats();
      const bool is_too_long = threads_ > 1 && tile_work * kFewestTasks * threads_ > work;
      if (is_too_long && cut.segments > 1 && partial_floats_ + floats <= kMostPartialFloats) {
        const int64_t wanted = ceil_div(tile_work * kWantedTasks * threads_, work);
        cut.pieces = std::min<int64_t>(wanted, cut.segments);
        partial_floats_ += floats;
      }
      tasks += own_tiles * (cut.pieces - (cut.pieces > 1 && cut.pieces == cut.segments));
    }
    return tasks;
  }

  // Late tiles see most keys, so they start first.
  void add_tiles(int64_t sequence, int head, float*& partials) {
    const Cut& cut = cuts_[sequence];
    for (int64_t row = round_up(cut.rows, tile_rows_); (row -= tile_rows_) >= 0;) {
      const int rows = std::min<int64_t>(tile_rows_, cut.rows - row);
      if (cut.pieces == 1) {
        tiles.push_back({sequence, head, row, rows});
        continue;
      }
      const int64_t floats = rows * attention_.partial_floats();
      const auto over = [&](int32_t first, int32_t end) {
        return AttentionTile{sequence,
                             head,
                             row,
                             rows,
                             cut.first_segment + first,
                             end - first,
                             partials + first * floats};
      };
      for (int64_t piece = 0; piece < cut.pieces; ++piece) {
        tiles.push_back(
            over(piece * cut.segments / cut.pieces, (piece + 1) * cut.segments / cut.pieces));
      }
      for (int each = 0; each < rows; ++each) merges.push_back({over(0, cut.segments), each});
      partials += cut.segments * floats;
    }
  }

  const Attention& attention_;
  const int threads_;
  std::vector<Cut> cuts_;
  int tile_rows_ = kMaxTileRows;
  int64_t partial_floats_ = 0;
};

}  // namespace lowbit
