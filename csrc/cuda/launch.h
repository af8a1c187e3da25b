#pragma once

#include <cstdint>

namespace lowbit::cuda {

using Stream = void*;

struct Launch {
  Stream stream;
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  // Only for a kernel that begins with wait_for_previous_launch().
  bool may_overlap = false;
};

}  // namespace lowbit::cuda
