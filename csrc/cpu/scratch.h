// Working memory that is kept between calls, since reuse saves a page fault a page.
#pragma once

#include <vector>

#include "common.h"

namespace lowbit {

class Scratch {
 public:
  // Valid until the next call.
  void* take(int64_t bytes) {
    const size_t count = ceil_div(bytes, sizeof(Line));
    if (lines_.size() < count) lines_ = std::vector<Line>(count);
    return lines_.data();
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

// This thread's scratch memory, valid until its next call.
inline void* scratch(int64_t bytes) {
  thread_local Scratch memory;
  return memory.take(bytes);
}

}  // namespace lowbit
