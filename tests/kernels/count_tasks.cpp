// Cuts work as the library does, but with kernels that only count it. Prints the work of each task,
// with a line for each job. The arguments are the threads, the tokens of a sequence, and then
// "product ROWS" or "attention HEADS CACHED_HEADS LENGTH...".
#include <iostream>
#include <mutex>
#include <string>

#include "cpu/linear.h"
#include "cpu/matrix_unit.h"
#include "cpu/thread_pool.h"

namespace lowbit {
namespace {

std::mutex mutex;
std::string jobs[2];

void count(int job, int64_t work) {
  std::lock_guard lock(mutex);
  jobs[job] += std::to_string(work) + " ";
}

void count_panels(const PackedWeight&, const Activations&, const ProductBlock& block) {
  count(0, block.panels);
}

void count_keys(const Attention& attention, const AttentionTile& tile) {
  int64_t keys = attention.sequences.lengths[tile.sequence] - tile.first_segment * kSegmentKeys;
  if (tile.partials) keys = std::min<int64_t>(keys, tile.segments * kSegmentKeys);
  count(0, keys * tile.rows);
}

void count_segments(const Attention&, const AttentionTile& tile, int, int) {
  count(1, tile.segments);
}

}  // namespace

const KernelTable& kernels() {
  static const KernelTable table{
      .multiply = count_panels, .attend = count_keys, .merge_segments = count_segments};
  return table;
}

int matrix_unit_groups() { return 0; }
bool reads_one_stream() { return false; }

}  // namespace lowbit

int main(int count, char** arguments) {
  using namespace lowbit;
  const auto number = [&](int place) { return std::stoi(arguments[place]); };
  set_thread_count(number(1));
  if (arguments[3] == std::string("product")) {
    multiply({.layout = {.rows = number(4)}}, {nullptr, number(2), true}, {}, {});
  } else {
    std::vector<int32_t> starts{0}, lengths;
    for (int place = 6; place < count; ++place) {
      starts.push_back(starts.back() + number(2));
      lengths.push_back(number(place));
    }
    attend({.sequences = {count - 6, starts.data(), lengths.data()},
            .heads = number(4),
            .cache = {.heads = number(5), .value_size = 128}});
  }
  std::cout << jobs[0] << "\n" << jobs[1];
}
