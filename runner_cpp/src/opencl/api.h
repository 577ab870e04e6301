// The part of OpenCL 1.2 that the runner uses, so that building needs no SDK. The lists are macros
// so that tests/opencl_api_test.cc can hold every entry against the Khronos headers.
#ifndef TVMDEPLOY_OPENCL_API_H_
#define TVMDEPLOY_OPENCL_API_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

struct _cl_platform_id;
struct _cl_device_id;
struct _cl_context;
struct _cl_command_queue;
struct _cl_mem;
struct _cl_program;
struct _cl_kernel;
struct _cl_event;

// clang-format off
#define TVMDEPLOY_OPENCL_CONSTANTS(X)                                          \
  X(kPlatformVersion, CL_PLATFORM_VERSION, 0x0901)                             \
  X(kContextPlatform, CL_CONTEXT_PLATFORM, 0x1084)                             \
  X(kDeviceTypeCpu, CL_DEVICE_TYPE_CPU, 1 << 1)                                \
  X(kDeviceTypeGpu, CL_DEVICE_TYPE_GPU, 1 << 2)                                \
  X(kDeviceTypeAll, CL_DEVICE_TYPE_ALL, 0xFFFFFFFF)                            \
  X(kDeviceType, CL_DEVICE_TYPE, 0x1000)                                       \
  X(kDeviceMaxComputeUnits, CL_DEVICE_MAX_COMPUTE_UNITS, 0x1002)               \
  X(kDeviceMaxWorkItemDimensions, CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS, 0x1003)  \
  X(kDeviceMaxWorkGroupSize, CL_DEVICE_MAX_WORK_GROUP_SIZE, 0x1004)            \
  X(kDeviceMaxWorkItemSizes, CL_DEVICE_MAX_WORK_ITEM_SIZES, 0x1005)            \
  X(kDeviceMaxMemAllocSize, CL_DEVICE_MAX_MEM_ALLOC_SIZE, 0x1010)              \
  X(kDeviceLocalMemSize, CL_DEVICE_LOCAL_MEM_SIZE, 0x1023)                     \
  X(kDeviceAvailable, CL_DEVICE_AVAILABLE, 0x1027)                             \
  X(kDeviceName, CL_DEVICE_NAME, 0x102B)                                       \
  X(kDeviceVendor, CL_DEVICE_VENDOR, 0x102C)                                   \
  X(kDriverVersion, CL_DRIVER_VERSION, 0x102D)                                 \
  X(kDeviceProfile, CL_DEVICE_PROFILE, 0x102E)                                 \
  X(kDeviceVersion, CL_DEVICE_VERSION, 0x102F)                                 \
  X(kDeviceExtensions, CL_DEVICE_EXTENSIONS, 0x1030)                           \
  X(kDeviceNativeVectorWidthFloat, CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT, 0x103A) \
  X(kQueueProfilingEnable, CL_QUEUE_PROFILING_ENABLE, 1 << 1)                  \
  X(kMemReadWrite, CL_MEM_READ_WRITE, 1 << 0)                                  \
  X(kMemReadOnly, CL_MEM_READ_ONLY, 1 << 2)                                    \
  X(kMemUseHostPtr, CL_MEM_USE_HOST_PTR, 1 << 3)                               \
  X(kMemCopyHostPtr, CL_MEM_COPY_HOST_PTR, 1 << 5)                             \
  X(kProgramBinarySizes, CL_PROGRAM_BINARY_SIZES, 0x1165)                      \
  X(kProgramBinaries, CL_PROGRAM_BINARIES, 0x1166)                             \
  X(kProgramBuildLog, CL_PROGRAM_BUILD_LOG, 0x1183)                            \
  X(kKernelNumArgs, CL_KERNEL_NUM_ARGS, 0x1191)                                \
  X(kKernelWorkGroupSize, CL_KERNEL_WORK_GROUP_SIZE, 0x11B0)                   \
  X(kKernelLocalMemSize, CL_KERNEL_LOCAL_MEM_SIZE, 0x11B2)                     \
  X(kProfilingCommandStart, CL_PROFILING_COMMAND_START, 0x1282)                \
  X(kProfilingCommandEnd, CL_PROFILING_COMMAND_END, 0x1283)

// Those that the functions below can return.
#define TVMDEPLOY_OPENCL_STATUSES(X)                                                           \
  X(CL_DEVICE_NOT_FOUND, -1) X(CL_DEVICE_NOT_AVAILABLE, -2) X(CL_COMPILER_NOT_AVAILABLE, -3)   \
  X(CL_MEM_OBJECT_ALLOCATION_FAILURE, -4) X(CL_OUT_OF_RESOURCES, -5)                           \
  X(CL_OUT_OF_HOST_MEMORY, -6) X(CL_PROFILING_INFO_NOT_AVAILABLE, -7)                          \
  X(CL_MEM_COPY_OVERLAP, -8) X(CL_BUILD_PROGRAM_FAILURE, -11)                                  \
  X(CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, -14) X(CL_INVALID_VALUE, -30)                \
  X(CL_INVALID_DEVICE_TYPE, -31) X(CL_INVALID_PLATFORM, -32) X(CL_INVALID_DEVICE, -33)         \
  X(CL_INVALID_CONTEXT, -34) X(CL_INVALID_QUEUE_PROPERTIES, -35)                               \
  X(CL_INVALID_COMMAND_QUEUE, -36) X(CL_INVALID_HOST_PTR, -37) X(CL_INVALID_MEM_OBJECT, -38)   \
  X(CL_INVALID_BINARY, -42) X(CL_INVALID_BUILD_OPTIONS, -43) X(CL_INVALID_PROGRAM, -44)        \
  X(CL_INVALID_PROGRAM_EXECUTABLE, -45) X(CL_INVALID_KERNEL_NAME, -46)                         \
  X(CL_INVALID_KERNEL_DEFINITION, -47) X(CL_INVALID_KERNEL, -48) X(CL_INVALID_ARG_INDEX, -49)  \
  X(CL_INVALID_ARG_VALUE, -50) X(CL_INVALID_ARG_SIZE, -51) X(CL_INVALID_KERNEL_ARGS, -52)      \
  X(CL_INVALID_WORK_DIMENSION, -53) X(CL_INVALID_WORK_GROUP_SIZE, -54)                         \
  X(CL_INVALID_WORK_ITEM_SIZE, -55) X(CL_INVALID_GLOBAL_OFFSET, -56)                           \
  X(CL_INVALID_EVENT_WAIT_LIST, -57) X(CL_INVALID_EVENT, -58) X(CL_INVALID_OPERATION, -59)     \
  X(CL_INVALID_BUFFER_SIZE, -61) X(CL_INVALID_GLOBAL_WORK_SIZE, -63)                           \
  X(CL_INVALID_PROPERTY, -64) X(CL_PLATFORM_NOT_FOUND_KHR, -1001)

#define TVMDEPLOY_OPENCL_FUNCTIONS(X)                                                             \
  X(Status, GetPlatformIDs, uint32_t, PlatformId*, uint32_t*)                                     \
  X(Status, GetPlatformInfo, PlatformId, uint32_t, size_t, void*, size_t*)                        \
  X(Status, GetDeviceIDs, PlatformId, uint64_t, uint32_t, DeviceId*, uint32_t*)                   \
  X(Status, GetDeviceInfo, DeviceId, uint32_t, size_t, void*, size_t*)                            \
  X(ContextId, CreateContext, const intptr_t*, uint32_t, const DeviceId*,                         \
    void (*)(const char*, const void*, size_t, void*), void*, Status*)                            \
  X(Status, ReleaseContext, ContextId)                                                            \
  X(QueueId, CreateCommandQueue, ContextId, DeviceId, uint64_t, Status*)                          \
  X(Status, ReleaseCommandQueue, QueueId)                                                         \
  X(MemoryId, CreateBuffer, ContextId, uint64_t, size_t, void*, Status*)                          \
  X(Status, ReleaseMemObject, MemoryId)                                                           \
  X(ProgramId, CreateProgramWithSource, ContextId, uint32_t, const char**, const size_t*, Status*) \
  X(ProgramId, CreateProgramWithBinary, ContextId, uint32_t, const DeviceId*, const size_t*,      \
    const uint8_t**, Status*, Status*)                                                            \
  X(Status, BuildProgram, ProgramId, uint32_t, const DeviceId*, const char*,                      \
    void (*)(ProgramId, void*), void*)                                                            \
  X(Status, GetProgramInfo, ProgramId, uint32_t, size_t, void*, size_t*)                          \
  X(Status, GetProgramBuildInfo, ProgramId, DeviceId, uint32_t, size_t, void*, size_t*)           \
  X(Status, ReleaseProgram, ProgramId)                                                            \
  X(KernelId, CreateKernel, ProgramId, const char*, Status*)                                      \
  X(Status, SetKernelArg, KernelId, uint32_t, size_t, const void*)                                \
  X(Status, GetKernelInfo, KernelId, uint32_t, size_t, void*, size_t*)                            \
  X(Status, GetKernelWorkGroupInfo, KernelId, DeviceId, uint32_t, size_t, void*, size_t*)         \
  X(Status, ReleaseKernel, KernelId)                                                              \
  X(Status, EnqueueNDRangeKernel, QueueId, KernelId, uint32_t, const size_t*, const size_t*,      \
    const size_t*, uint32_t, const EventId*, EventId*)                                            \
  X(Status, EnqueueWriteBuffer, QueueId, MemoryId, uint32_t, size_t, size_t, const void*,         \
    uint32_t, const EventId*, EventId*)                                                           \
  X(Status, EnqueueReadBuffer, QueueId, MemoryId, uint32_t, size_t, size_t, void*, uint32_t,      \
    const EventId*, EventId*)                                                                     \
  X(Status, EnqueueCopyBuffer, QueueId, MemoryId, MemoryId, size_t, size_t, size_t, uint32_t,     \
    const EventId*, EventId*)                                                                     \
  X(Status, Flush, QueueId)                                                                       \
  X(Status, Finish, QueueId)                                                                      \
  X(Status, GetEventProfilingInfo, EventId, uint32_t, size_t, void*, size_t*)                     \
  X(Status, ReleaseEvent, EventId)
// clang-format on

namespace tvmdeploy::cl {

using Status = int32_t;
using PlatformId = _cl_platform_id*;
using DeviceId = _cl_device_id*;
using ContextId = _cl_context*;
using QueueId = _cl_command_queue*;
using MemoryId = _cl_mem*;
using ProgramId = _cl_program*;
using KernelId = _cl_kernel*;
using EventId = _cl_event*;

inline constexpr Status kSuccess = 0;
inline constexpr Status kInvalidKernelName = -46;

#define TVMDEPLOY_DECLARE(name, khronos_name, value) inline constexpr uint32_t name = value;
TVMDEPLOY_OPENCL_CONSTANTS(TVMDEPLOY_DECLARE)
#undef TVMDEPLOY_DECLARE

// The entry points of one library, named without their "cl".
struct Api {
#define TVMDEPLOY_DECLARE(Result, name, ...) Result (*name)(__VA_ARGS__) = nullptr;
  TVMDEPLOY_OPENCL_FUNCTIONS(TVMDEPLOY_DECLARE)
#undef TVMDEPLOY_DECLARE
};

// Owns a reference to an OpenCL object, and holds the function that releases it.
template <class Id>
using Owned = std::unique_ptr<std::remove_pointer_t<Id>, Status (*)(Id)>;

// As in "CL_OUT_OF_RESOURCES".
std::string StatusName(Status status);

[[noreturn]] void FailCall(Status status, const char* function, std::string_view subject);

// Throws Error unless `function` succeeded. `subject` names the kernel or step, if there is one.
inline void Check(Status status, const char* function, std::string_view subject = {}) {
  if (status != kSuccess) FailCall(status, function, subject);
}

// Reads a string through `query(size, value, size_out)`. Empty if the driver has none to give.
template <class Query>
std::string QueryText(Query query) {
  size_t size = 0;
  if (query(0, nullptr, &size) != kSuccess) return "";
  std::string text(size, '\0');
  if (query(size, text.data(), nullptr) != kSuccess) return "";
  // Some drivers pad with spaces. npos + 1 is 0.
  text.resize(text.find_last_not_of(std::string_view(" \n\0", 3)) + 1);
  return text;
}

}  // namespace tvmdeploy::cl

#endif  // TVMDEPLOY_OPENCL_API_H_
