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
