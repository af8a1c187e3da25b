// The one thread pool behind every kernel. It starts on first use and survives fork().
#pragma once

#include <algorithm>
#include <cstdint>

namespace lowbit {

int thread_count();
void set_thread_count(int count);

using TaskFunction = void (*)(const void* context, int64_t task);
void run_tasks(int64_t count, TaskFunction function, const void* context);

// Calls body(0) to body(count - 1), each once, on any threads. If it throws, the caller gets the
// first exception once no thread is left inside it. A loop within another runs on its own thread.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  run_tasks(
      count, [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); },
      &body);
}

// For calls too short to be tasks of their own: a thread takes `per_task` neighbours at a time.
template <class Body>
void parallel_for(int64_t count, int64_t per_task, const Body& body) {
  parallel_for((count + per_task - 1) / per_task, [&](int64_t task) {
    for (int64_t i = task * per_task; i < std::min(count, (task + 1) * per_task); ++i) body(i);
  });
}

}  // namespace lowbit
