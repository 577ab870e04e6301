// Each thread has a queue: a contiguous range of tasks, the same in every launch, so that it meets
// the data it wrote in the previous kernel. It takes chunks from the front of its own queue, then
// from the back of the others'. A launch ends when its tasks are done, so it never waits for a
// worker that is asleep or was descheduled before it took any. A thread that has been getting few
// tasks done, as on a little core, takes smaller chunks, so that the others do not wait for it.
#include "tvmdeploy/thread_pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstring>

#include "base/stopwatch.h"
#include "base/text.h"
#include "runtime/cpu_topology.h"

namespace tvmdeploy {
namespace {

// Two cache lines, because CPUs prefetch them in pairs.
constexpr size_t kNoSharing = 128;
// Kernels keep tiles on the stack, and musl's default is only 128 KB.
constexpr size_t kStackBytes = 8 << 20;

// Long enough to bridge a serial kernel, since waking up costs tens of microseconds.
constexpr double kWorkerSpinMs = 1.0;
// Longer than a task usually takes. After that its thread has probably lost its core, and the
// caller sleeps to offer its own.
constexpr double kCallerSpinMs = 0.3;

using Word = std::atomic<uint32_t>;

void Sleep(Word& word, uint32_t while_equal_to) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, while_equal_to, nullptr, nullptr, 0);
}

void WakeAll(Word& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  __asm__ volatile("yield");
#endif
}

// A range of tasks in one word, so that a single compare-and-swap claims from either end.
constexpr uint32_t Range(int begin, int end) { return begin << 16 | end; }
constexpr int BeginOf(uint32_t range) { return static_cast<int>(range >> 16); }
constexpr int EndOf(uint32_t range) { return static_cast<int>(range & 0xffff); }
constexpr bool IsEmpty(uint32_t range) { return BeginOf(range) == EndOf(range); }

}  // namespace

class ThreadPool::Impl {
 public:
  Impl(int threads, const std::vector<int>& cpus)
      : cpus_(cpus), oversubscribed_(static_cast<size_t>(threads) > cpus.size()), queues_(threads) {
    workers_.reserve(threads - 1);  // Each worker keeps a pointer to its entry.
    for (Queue& queue : queues_) queue.pace = kPaceUnit * kTaskCount / threads;
    for (int thread = 1; thread < threads; ++thread) StartWorker(thread);
  }

  ~Impl() { StopWorkers(); }

  int threads() const { return static_cast<int>(queues_.size()); }

  bool Run(ChunkFunction function, void* context) {
    const int count = threads();
    if (count == 1 || in_use_.exchange(true, std::memory_order_acquire)) {
      return function(context, {0, 0, 1, 1});
    }
    progress_.store(kTaskCount, std::memory_order_relaxed);
    for (int thread = count - 1; thread >= 0; --thread) {
      Queue& queue = queues_[thread];
      queue.function = function;
      queue.context = context;
      queue.range.store(Range(kTaskCount * thread / count, kTaskCount * (thread + 1) / count),
                        std::memory_order_release);
    }
    // A worker that is just falling asleep may be missed. Its tasks are then stolen, and the next
    // launch wakes it, which is cheaper than a fence in every launch.
    if (alarm_.load(std::memory_order_relaxed) & kWorkersAsleep) {
      caller_cpu_.store(sched_getcpu());
      alarm_.fetch_add(kWorkersAsleep);
      WakeAll(alarm_);
    }
    Work(0);
    const bool succeeded = AwaitCompletion();
    in_use_.store(false, std::memory_order_release);
    return succeeded;
  }

 private:
  struct alignas(kNoSharing) Queue {
    Word range{0};
    // Read only after a claim, which holds the launch open, so they cannot be stale.
    ChunkFunction function = nullptr;
    void* context = nullptr;
    // Its own thread's alone: a moving average of the tasks that it does in a launch.
    uint32_t pace = 0;
  };

  struct Worker {
    Impl* pool;
    int thread;
    pthread_t handle;
  };

  static constexpr uint32_t kPaceUnit = 16;  // What one task counts for in `pace`.
  // progress_ holds the number of unfinished tasks and two flags.
  static constexpr uint32_t kUnfinishedMask = 0xffff;
  static constexpr uint32_t kCallerAsleep = 1 << 16;
  static constexpr uint32_t kFailed = 1 << 17;
  // The low bit of alarm_. Adding it clears it and carries, so every wake-up changes the word.
  static constexpr uint32_t kWorkersAsleep = 1;

  void StartWorker(int thread) {
    Worker& worker = workers_.emplace_back(Worker{this, thread, {}});
    const auto entry = [](void* argument) -> void* {
      const auto* self = static_cast<const Worker*>(argument);
      self->pool->Serve(self->thread);
      return nullptr;
    };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kStackBytes);
    const int status = pthread_create(&worker.handle, &attributes, entry, &worker);
    pthread_attr_destroy(&attributes);
    if (status != 0) {
      workers_.pop_back();
      StopWorkers();
      Fail(ErrorKind::kDevice, "Cannot start ", threads(), " threads: ", std::strerror(status),
           ". Ask for fewer.");
    }
  }

  void StopWorkers() {
    stopping_.store(true);
    alarm_.fetch_add(2 * kWorkersAsleep);
    WakeAll(alarm_);
    for (const Worker& worker : workers_) pthread_join(worker.handle, nullptr);
  }

  // Returns whether `ready` became true in time.
  template <class Ready>
  bool Spin(double limit_ms, Ready ready) const {
    if (ready()) return true;
    const int polls_per_yield = oversubscribed_ ? 1 : 512;
    const Stopwatch stopwatch;
    do {
      for (int poll = 0; poll < polls_per_yield; ++poll) {
        if (ready()) return true;
        Pause();
      }
      sched_yield();  // The thread that we wait for may be queued on this very core.
    } while (stopwatch.ElapsedMs() < limit_ms);
    return false;
  }

  void Serve(int thread) {
    // Not pinned to one core, so that the scheduler can move a worker away from a busy one.
    RestrictThreadTo(cpus_);
    MoveIfMisplaced();
    const auto is_needed = [&] {
      return !IsEmpty(queues_[thread].range.load()) || stopping_.load();
    };
    while (!stopping_.load()) {
      if (Spin(kWorkerSpinMs, is_needed)) {
        Work(thread);
      } else {
        const uint32_t alarm = alarm_.fetch_or(kWorkersAsleep) | kWorkersAsleep;
        if (!is_needed()) Sleep(alarm_, alarm);
        MoveIfMisplaced();
      }
    }
  }

  void MoveIfMisplaced() const {
    int cpu = sched_getcpu();
    // Our CPUs may have been unavailable so far, and a change of cpuset resets a thread's mask.
    if (std::count(cpus_.begin(), cpus_.end(), cpu) == 0) {
      if (!RestrictThreadTo(cpus_)) return;
      cpu = sched_getcpu();
    }
    // Schedulers that save power start and wake a thread on its waker's core, and take longer than
    // an inference to move it.
    if (oversubscribed_ || cpu != caller_cpu_.load()) return;
    RestrictThreadTo(cpus_, /*except=*/cpu);
    RestrictThreadTo(cpus_);
  }

  void Work(int thread) {
    const int count = threads();
    uint32_t& pace = queues_[thread].pace;
    const int most = static_cast<int>(std::max(1u, (pace + kPaceUnit) / (4 * kPaceUnit)));
    uint32_t finished = 0;
    for (int distance = 0; distance < count; ++distance) {
      Queue& queue = queues_[(thread + distance) % count];
      Chunk chunk{thread, 0, 0, kTaskCount};
      while (Claim(queue, /*from_front=*/distance == 0, most, chunk)) {
        if (!queue.function(queue.context, chunk)) progress_.fetch_or(kFailed);
        finished += chunk.end - chunk.begin;
      }
    }
    if (finished == 0) return;
    pace = (3 * pace + kPaceUnit * finished) / 4;
    const uint32_t progress = progress_.fetch_sub(finished) - finished;
    if ((progress & ~kFailed) == kCallerAsleep) WakeAll(progress_);
  }

  // Takes a quarter of what is left: few atomic operations at first, fine balance at the end.
  static bool Claim(Queue& queue, bool from_front, int most, Chunk& chunk) {
    uint32_t range = queue.range.load(std::memory_order_relaxed);
    while (!IsEmpty(range)) {
      const int begin = BeginOf(range);
      const int end = EndOf(range);
      const int size = std::min((end - begin + 3) / 4, most);
      const uint32_t rest = from_front ? Range(begin + size, end) : Range(begin, end - size);
      if (queue.range.compare_exchange_weak(range, rest, std::memory_order_acquire,
                                            std::memory_order_relaxed)) {
        chunk.begin = from_front ? begin : end - size;
        chunk.end = chunk.begin + size;
        return true;
      }
    }
    return false;
  }

  bool AwaitCompletion() {
    if (!Spin(kCallerSpinMs, [&] { return (progress_.load() & kUnfinishedMask) == 0; })) {
      progress_.fetch_or(kCallerAsleep);
      for (uint32_t progress; (progress = progress_.load()) & kUnfinishedMask;) {
        Sleep(progress_, progress);
      }
    }
    return (progress_.load() & kFailed) == 0;
  }

  const std::vector<int> cpus_;
  const bool oversubscribed_;
  std::vector<Queue> queues_;
  std::vector<Worker> workers_;
  std::atomic<bool> stopping_{false};
  Word alarm_{0};
  std::atomic<int> caller_cpu_{sched_getcpu()};  // As of the last wake-up.
  alignas(kNoSharing) Word progress_{0};
  alignas(kNoSharing) std::atomic<bool> in_use_{false};
};

ThreadPool::ThreadPool(int threads, const std::vector<int>& cpus) {
  if (threads < 1 || threads > kMaxThreads) {
    Fail(ErrorKind::kUsage, "A pool cannot have ", threads, " threads. Ask for 1 to ", kMaxThreads,
         ".");
  }
  impl_ = std::make_unique<Impl>(threads, cpus);
}

ThreadPool::~ThreadPool() = default;

int ThreadPool::threads() const { return impl_->threads(); }

bool ThreadPool::Run(ChunkFunction function, void* context) {
  return impl_->Run(function, context);
}

}  // namespace tvmdeploy
