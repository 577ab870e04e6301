// Kernels that stock TVM built, unlike ours, check their arguments and say what is wrong through
// two functions of tvm-ffi. The runner defines those, so that its RPC server can load such kernels.
#ifndef TVMDEPLOY_RUNTIME_KERNEL_ERRORS_H_
#define TVMDEPLOY_RUNTIME_KERNEL_ERRORS_H_

#include <tvm/ffi/c_api.h>

#include <string>

namespace tvmdeploy {

// What the calling thread's last kernel said, once. Empty if it said nothing.
std::string TakeKernelError();

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_KERNEL_ERRORS_H_
