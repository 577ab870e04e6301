#include "tvmdeploy/thread_pool.h"

#include <atomic>
#include <chrono>
#include <thread>

#include "harness.h"
#include "runtime/cpu_topology.h"

namespace tvmdeploy {
namespace {

using Chunk = ThreadPool::Chunk;
constexpr int kTasks = ThreadPool::kTaskCount;

template <class Body>
bool RunLoop(ThreadPool& pool, Body body) {
  return pool.Run([](void* self, Chunk chunk) { return (*static_cast<Body*>(self))(chunk); },
                  &body);
}

// Plain ints, so that a missing ordering shows under ThreadSanitizer.
bool CoversEverythingOnce(ThreadPool& pool, int launches) {
  std::vector<int> visits(kTasks);
  for (int launch = 1; launch <= launches; ++launch) {
    const bool succeeded = RunLoop(pool, [&](Chunk chunk) {
      const int share = kTasks / chunk.task_count;
      for (int i = chunk.begin * share; i < chunk.end * share; ++i) ++visits[i];
      return chunk.thread < pool.threads();
    });
    if (!succeeded || visits != std::vector<int>(kTasks, launch)) return false;
  }
  return true;
}

void SleepMs(int milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

TEST(EveryTaskRunsOnceForAnyThreadCount) {
  for (int threads : {1, 2, 3, 7, 64}) {
    ThreadPool pool(threads, AllowedCpus());
    CHECK(CoversEverythingOnce(pool, 2000));
  }
}

TEST(OneThreadGetsOneTask) {
  ThreadPool pool(1, AllowedCpus());
  CHECK(RunLoop(pool, [](Chunk chunk) { return chunk.task_count == 1 && chunk.end == 1; }));
}

TEST(ThreadCountIsChecked) {
  CHECK(Throws("1 to 64", [] { ThreadPool pool(0, AllowedCpus()); }));
  CHECK(Throws("1 to 64", [] { ThreadPool pool(65, AllowedCpus()); }));
}

TEST(SleepingWorkerAndSleepingCallerAreWoken) {
  const std::vector<int> one_cpu = {AllowedCpus().back()};
  ThreadPool pool(2, one_cpu);
  int launches_with_worker = 0;
  while (launches_with_worker < 3) {
    SleepMs(5);
    std::atomic<bool> worker_came{false};
    CHECK(RunLoop(pool, [&](Chunk chunk) {
      if (chunk.thread == 0) {
        SleepMs(worker_came ? 0 : 1);
        return true;
      }
      worker_came = true;
      SleepMs(10);
      return AllowedCpus() == one_cpu;
    }));
    launches_with_worker += worker_came;
  }
}

TEST(TasksOfAStalledThreadAreStolen) {
  ThreadPool pool(2, AllowedCpus());
  std::atomic<int> done{0};
  int done_by_worker = 0;
  CHECK(RunLoop(pool, [&](Chunk chunk) {
    const int size = chunk.end - chunk.begin;
    if (chunk.thread == 1) {
      while (done + size != kTasks) std::this_thread::yield();
      done_by_worker += size;
    }
    done += size;
    return true;
  }));
  CHECK(done == kTasks && done_by_worker < kTasks / 2);
}

// Each of the slow thread's chunks lasts until all the other tasks are done.
int LargestChunkOfSlowThread(ThreadPool& pool, int slow_thread) {
  std::atomic<int> done{0}, largest{0};
  CHECK(RunLoop(pool, [&](Chunk chunk) {
    const int size = chunk.end - chunk.begin;
    if (chunk.thread == slow_thread) {
      largest = size;
      while (done + size != kTasks) std::this_thread::yield();
    } else {
      // A worker may have slept through the launch, and is then left out of it.
      for (int waits = 0; largest == 0 && waits < 20; ++waits) SleepMs(1);
    }
    done += size;
    return true;
  }));
  return largest;
}

TEST(SlowThreadComesToTakeSingleTasksAndRecovers) {
  for (int slow_thread : {0, 1}) {
    ThreadPool pool(2, AllowedCpus());
    const auto next = [&](int thread) {
      int largest = 0;
      while (largest == 0) largest = LargestChunkOfSlowThread(pool, thread);
      return largest;
    };
    for (int launch = 0; launch < 20; ++launch) next(slow_thread);
    CHECK(next(slow_thread) == 1);
    for (int launch = 0; launch < 5; ++launch) next(1 - slow_thread);
    CHECK(next(slow_thread) == kTasks / 8);
  }
}

TEST(FailureIsReportedAndThenForgotten) {
  ThreadPool pool(3, AllowedCpus());
  CHECK(!RunLoop(pool, [](Chunk chunk) { return chunk.end != kTasks; }));
  CHECK(CoversEverythingOnce(pool, 10));
}

TEST(NestedLoopRunsInline) {
  ThreadPool pool(3, AllowedCpus());
  CHECK(RunLoop(pool, [&](Chunk) {
    return RunLoop(pool, [](Chunk inner) { return inner.task_count == 1; });
  }));
}

TEST(CallersCanShareAPool) {
  ThreadPool pool(3, AllowedCpus());
  bool other_succeeded = false;
  std::thread other([&] { other_succeeded = CoversEverythingOnce(pool, 3000); });
  const bool succeeded = CoversEverythingOnce(pool, 3000);
  other.join();
  CHECK(succeeded && other_succeeded);
}

}  // namespace
}  // namespace tvmdeploy
