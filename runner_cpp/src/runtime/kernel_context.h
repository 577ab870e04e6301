#ifndef TVMDEPLOY_RUNTIME_KERNEL_CONTEXT_H_
#define TVMDEPLOY_RUNTIME_KERNEL_CONTEXT_H_

#include <tvm/ffi/c_api.h>

#include <vector>

#include "runtime/library.h"
#include "runtime/workspace.h"
#include "tvmdeploy/thread_pool.h"

namespace tvmdeploy {

using KernelFunction = TVMFFISafeCallType;

// Points the library's function slots at the runner. The slots are shared by all who use the
// library, so the functions behind them find their KernelContext through the calling thread.
void ConnectSlots(const Library& library);

// Null if the library has no such kernel.
KernelFunction FindKernel(const Library& library, const std::string& name);

// A kernel fails for no other reasons than these.
enum class KernelStatus { kDone, kOutOfMemory, kIndexOutOfRange };

// The threads and scratch memory that kernels use. For one calling thread at a time.
class KernelContext {
 public:
  KernelContext(ThreadPool& pool, size_t workspace_bytes);

  [[nodiscard]] KernelStatus Call(KernelFunction kernel, const std::vector<TVMFFIAny>& arguments);

  // Replaces each thread's scratch memory. Throws Error.
  void ResizeWorkspaces(size_t bytes);

  ThreadPool& pool() { return pool_; }
  Workspace& workspace(int thread) { return workspaces_[thread]; }

 private:
  ThreadPool& pool_;
  std::vector<Workspace> workspaces_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_KERNEL_CONTEXT_H_
