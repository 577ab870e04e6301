// Internal. Applications use tvm_runner.h.
#ifndef TVMDEPLOY_THREAD_POOL_H_
#define TVMDEPLOY_THREAD_POOL_H_

#include <memory>
#include <vector>

namespace tvmdeploy {

// Persistent threads that share out the tasks of a parallel loop. The calling thread takes part.
class ThreadPool {
 public:
  static constexpr int kTaskCount = 64;
  static constexpr int kMaxThreads = kTaskCount;

  // Tasks [begin, end) out of `task_count`, given to the pool's thread number `thread`. The calling
  // thread is number 0.
  struct Chunk {
    int thread;
    int begin;
    int end;
    int task_count;
  };
  // Returns false on failure and must not throw.
  using ChunkFunction = bool (*)(void* context, Chunk chunk);

  // Starts `threads - 1` workers, which may run on any of `cpus`.
  ThreadPool(int threads, const std::vector<int>& cpus);
  ~ThreadPool();

  int threads() const;

  // Runs every task once and returns whether all succeeded. Any thread may call it at any time: a
  // pool that is in use, or has one thread, runs the loop as a single task on the caller.
  [[nodiscard]] bool Run(ChunkFunction function, void* context);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_THREAD_POOL_H_
