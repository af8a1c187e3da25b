#include "cpu/thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "common.h"

namespace lowbit {
namespace {

// A few threads spin through the Python between two layers, and leave their cores to the server
// between two steps. Many would take too long to wake, so they spin through that too.
constexpr std::chrono::microseconds kShortSpin(500), kLongSpin(3000);
constexpr int kFewThreads = 4;
constexpr int kSpinsPerYield = 64;

thread_local bool is_in_task = false;

// Spins until ready() or until the time has passed, and lets other processes have the core.
template <class Ready>
bool spin_for(std::chrono::microseconds time, const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + time;
  do {
    for (int spin = 0; spin < kSpinsPerYield; ++spin) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Each thread works through its own run of consecutive tasks, which keeps its reads sequential,
// and then helps with the others'. The caller waits for tasks, never for threads, so a worker that
// the system has descheduled delays nothing unless it holds a task.
class Pool {
 public:
  explicit Pool(int threads) : runs_(threads), open_runs_(ceil_div(threads, 64)) {
    try {
      for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i] { serve(i); });
    } catch (const std::exception&) {  // The others take the runs of those that cannot start.
    }
  }

  ~Pool() {
    stopping_ = true;
    wake(work_posted_);
    for (std::thread& worker : workers_) worker.join();
  }

  void run(int64_t count, TaskFunction function, const void* context) {
    function_ = function;
    context_ = context;
    count_ = count;
    unfinished_ = count;
    for (size_t first = 0; first < runs_.size(); first += 64) {
      const size_t end = std::min(first + 64, runs_.size());
      uint64_t open = 0;
      for (size_t run = first; run < end; ++run) open |= uint64_t{run_size(run) > 0} << run % 64;
      open_runs_[first / 64].bits = open;
      for (size_t run = first; run < end; ++run) {
        runs_[run].unclaimed.store(run_size(run), std::memory_order_release);
      }
    }
    ++jobs_posted_;
    if (sleeping_workers_ > 0) wake(work_posted_);
    drain(0);
    wait(work_finished_, sleeping_callers_, [this] { return unfinished_ == 0; });
    if (has_failed_) {
      has_failed_ = false;
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
  }

 private:
  struct alignas(64) Run {
    std::atomic<int64_t> unclaimed = 0;
  };

  // A bit for each run that has tasks left, so that an idle thread need not look into them all.
  struct alignas(64) OpenRuns {
    std::atomic<uint64_t> bits = 0;
  };

  int64_t run_start(size_t run) const { return ceil_div(count_ * run, runs_.size()); }
  int64_t run_size(size_t run) const { return run_start(run + 1) - run_start(run); }

  void serve(size_t own_run) {
    for (uint64_t seen = 0; !stopping_;) {
      wait(work_posted_, sleeping_workers_, [&] { return jobs_posted_ != seen || stopping_; });
      seen = jobs_posted_;
      drain(own_run);
    }
  }

  // Returns how many tasks it ran. The job's fields are read only after a claim, and an unreported
  // claim keeps them alive.
  int64_t work_through(size_t run) {
    int64_t finished = 0;
    std::atomic<int64_t>& unclaimed = runs_[run].unclaimed;
    for (int64_t left; unclaimed > 0 && (left = unclaimed.fetch_sub(1)) > 0; ++finished) {
      if (left == 1) open_runs_[run / 64].bits &= ~(uint64_t{1} << run % 64);
      try {
        function_(context_, run_start(run + 1) - left);
      } catch (...) {
        if (!has_failed_.exchange(true)) failure_ = std::current_exception();
      }
    }
    return finished;
  }

  // Threads help their next neighbours first, so that they do not all meet in one run.
  void drain(size_t own_run) {
    is_in_task = true;
    int64_t finished = work_through(own_run);
    for (size_t i = 0; i < open_runs_.size(); ++i) {
      const size_t word = (own_run / 64 + i) % open_runs_.size();
      const int turn = own_run % 64;
      for (uint64_t unseen = ~uint64_t{0}; (unseen &= open_runs_[word].bits);) {
        const int bit = (std::countr_zero(std::rotr(unseen, turn)) + turn) % 64;
        unseen &= ~(uint64_t{1} << bit);
        finished += work_through(word * 64 + bit);
      }
    }
    is_in_task = false;
    if (finished > 0 && unfinished_.fetch_sub(finished) == finished && sleeping_callers_ > 0) {
      wake(work_finished_);
    }
  }

  template <class Ready>
  void wait(std::condition_variable& event, std::atomic<int>& sleepers, const Ready& ready) {
    if (spin_for(runs_.size() > kFewThreads ? kLongSpin : kShortSpin, ready)) return;
    std::unique_lock lock(sleep_mutex_);
    ++sleepers;
    event.wait(lock, ready);
    --sleepers;
  }

  void wake(std::condition_variable& event) {
    std::lock_guard lock(sleep_mutex_);
    event.notify_all();
  }

  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  std::vector<Run> runs_;
  std::vector<OpenRuns> open_runs_;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
  alignas(64) std::atomic<uint64_t> jobs_posted_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<int> sleeping_workers_ = 0;
  std::atomic<int> sleeping_callers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex sleep_mutex_;
  std::condition_variable work_posted_;
  std::condition_variable work_finished_;
  std::vector<std::thread> workers_;
};

std::atomic<int> threads = 1;
std::mutex pool_mutex;
Pool* pool = nullptr;  // Never destroyed at exit: another thread may still be inside it.

// A child has none of the parent's threads, so it abandons the pool and starts its own.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { pool_mutex.lock(); }, [] { pool_mutex.unlock(); },
                   [] {
                     pool = nullptr;
                     pool_mutex.unlock();
                   });

}  // namespace

int thread_count() { return threads; }

void set_thread_count(int count) {
  std::lock_guard lock(pool_mutex);
  delete pool;
  pool = nullptr;
  threads = count;
}

void run_tasks(int64_t count, TaskFunction function, const void* context) {
  if (count <= 1 || threads == 1 || is_in_task) {
    for (int64_t task = 0; task < count; ++task) function(context, task);
    return;
  }
  std::lock_guard lock(pool_mutex);
  if (pool == nullptr) pool = new Pool(threads);
  pool->run(count, function, context);
}

}  // namespace lowbit
