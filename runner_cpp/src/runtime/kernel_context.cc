#include "runtime/kernel_context.h"

#include <utility>

namespace tvmdeploy {
namespace {

// TVM's TVMParallelGroupEnv and FTVMParallelLambda, which the tvm-ffi headers do not declare.
struct TaskGroup {
  void* barrier;
  int32_t task_count;
};
using Task = int (*)(int task, TaskGroup* group, void* closure);

struct ThreadState {
  KernelContext* context;  // Null inside a task, so that nested loops run inline.
  Workspace* workspace;
};
thread_local ThreadState current = {};

class ScopedThreadState {
 public:
  explicit ScopedThreadState(ThreadState state) : previous_(std::exchange(current, state)) {}
  ~ScopedThreadState() { current = previous_; }

 private:
  ThreadState previous_;
};

struct ParallelLoop {
  Task task;
  void* closure;
  KernelContext* context;
};

bool RunChunk(void* argument, ThreadPool::Chunk chunk) {
  const ParallelLoop loop = *static_cast<const ParallelLoop*>(argument);
  const ScopedThreadState state({nullptr, &loop.context->workspace(chunk.thread)});
  TaskGroup group{nullptr, chunk.task_count};
  for (int task = chunk.begin; task < chunk.end; ++task) {
    if (loop.task(task, &group, loop.closure) != 0) return false;
  }
  return true;
}

int ParallelLaunch(Task task, void* closure, int /*requested_tasks*/) {
  if (current.context == nullptr) {
    TaskGroup group{nullptr, 1};
    return task(0, &group, closure);
  }
  ParallelLoop loop{task, closure, current.context};
  return loop.context->pool().Run(RunChunk, &loop) ? 0 : -1;
}

void* AllocWorkspace(int /*device_type*/, int /*device_id*/, uint64_t bytes, int /*type_code*/,
                     int /*type_bits*/) {
  return current.workspace->Allocate(bytes);
}

int FreeWorkspace(int /*device_type*/, int /*device_id*/, void* address) {
  current.workspace->Free(address);
  return 0;
}

template <class Function>
void FillSlot(const Library& library, const char* name, Function* function) {
  if (void* slot = library.Find(name)) *static_cast<Function**>(slot) = function;
}

}  // namespace

void ConnectSlots(const Library& library) {
  FillSlot(library, "__TVMBackendParallelLaunch", ParallelLaunch);
  FillSlot(library, "__TVMBackendAllocWorkspace", AllocWorkspace);
  FillSlot(library, "__TVMBackendFreeWorkspace", FreeWorkspace);
}

KernelFunction FindKernel(const Library& library, const std::string& name) {
  return reinterpret_cast<KernelFunction>(library.Find("__tvm_ffi_" + name));
}

KernelContext::KernelContext(ThreadPool& pool, size_t workspace_bytes) : pool_(pool) {
  workspaces_.reserve(pool.threads());
  for (int thread = 0; thread < pool.threads(); ++thread) workspaces_.emplace_back(workspace_bytes);
}

void KernelContext::ResizeWorkspaces(size_t bytes) {
  for (Workspace& workspace : workspaces_) workspace.Resize(bytes);
}

KernelStatus KernelContext::Call(KernelFunction kernel, const std::vector<TVMFFIAny>& arguments) {
  const ScopedThreadState state({this, &workspaces_[0]});
  TVMFFIAny result{};
  if (kernel(nullptr, arguments.data(), static_cast<int32_t>(arguments.size()), &result) == 0) {
    return KernelStatus::kDone;
  }
  KernelStatus status = KernelStatus::kIndexOutOfRange;
  for (Workspace& workspace : workspaces_) {
    if (workspace.ran_out()) status = KernelStatus::kOutOfMemory;
    workspace.Reset();
  }
  return status;
}

}  // namespace tvmdeploy
