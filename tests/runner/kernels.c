// Kernels with mod.so's calling convention. They take their sizes from their arguments, and the
// test packages give them the names that carry a signature.
#include <math.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

typedef struct {
  void* barrier;
  int32_t task_count;
} TaskGroup;
typedef int (*Task)(int task, TaskGroup* group, void* closure);

int (*__TVMBackendParallelLaunch)(Task task, void* closure, int task_count);
void* (*__TVMBackendAllocWorkspace)(int device_type, int id, uint64_t bytes, int code, int bits);
int (*__TVMBackendFreeWorkspace)(int device_type, int id, void* address);

#define KERNEL(name) int name(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result)

static void* Data(const TVMFFIAny* args, int index) { return ((DLTensor*)args[index].v_ptr)->data; }

static int64_t Count(const TVMFFIAny* args, int index) {
  const DLTensor* tensor = args[index].v_ptr;
  int64_t count = 1;
  for (int axis = 0; axis < tensor->ndim; ++axis) count *= tensor->shape[axis];
  return count;
}

// Each sum passes through scratch memory, which shows any that two threads share.
static int AddTask(int task, TaskGroup* group, void* closure) {
  const TVMFFIAny* args = closure;
  const int64_t begin = Count(args, 2) * task / group->task_count;
  const int64_t end = Count(args, 2) * (task + 1) / group->task_count;
  const float *a = Data(args, 0), *b = Data(args, 1);
  float* sums = __TVMBackendAllocWorkspace(kDLCPU, 0, (end - begin) * 4, kDLFloat, 32);
  if (sums == NULL || (uintptr_t)sums % 64 != 0) return -1;
  for (int64_t i = begin; i < end; ++i) sums[i - begin] = a[i] + b[i];
  memcpy((float*)Data(args, 2) + begin, sums, (end - begin) * 4);
  return __TVMBackendFreeWorkspace(kDLCPU, 0, sums);
}

KERNEL(add) { return __TVMBackendParallelLaunch(AddTask, (void*)args, 0); }

static int NestedAddTask(int task, TaskGroup* group, void* closure) {
  return task == group->task_count - 1 ? __TVMBackendParallelLaunch(AddTask, closure, 0) : 0;
}

KERNEL(nested_add) { return __TVMBackendParallelLaunch(NestedAddTask, (void*)args, 0); }

// Two outputs, and imports from libm.
KERNEL(tanh_and_erf) {
  const float* x = Data(args, 0);
  for (int64_t i = 0; i < Count(args, 0); ++i) {
    ((float*)Data(args, 1))[i] = tanhf(x[i]);
    ((float*)Data(args, 2))[i] = erff(x[i]);
  }
  return 0;
}

// Derives a weight: each byte of the input, plus a size and the number of earlier calls.
KERNEL(add_to_bytes) {
  static uint8_t calls;
  const int32_t addend = *(const int32_t*)Data(args, 2) + calls++;
  for (int64_t i = 0; i < Count(args, 0); ++i) {
    ((uint8_t*)Data(args, 1))[i] = (uint8_t)(((const uint8_t*)Data(args, 0))[i] + addend);
  }
  return addend > 255;
}

// Writes how many times it has been called.
KERNEL(count_calls) {
  static int64_t calls;
  *(int64_t*)Data(args, 0) = ++calls;
  return 0;
}

// Writes the address of each argument into the last.
KERNEL(addresses) {
  for (int i = 0; i < count; ++i) ((uint64_t*)Data(args, count - 1))[i] = (uintptr_t)Data(args, i);
  return 0;
}

static int FailingTask(int task, TaskGroup* group, void* closure) {
  return task == group->task_count - 1 ? -1 : 0;
}

KERNEL(fail) { return __TVMBackendParallelLaunch(FailingTask, NULL, 0); }

KERNEL(crash) { __builtin_trap(); }

KERNEL(hang) {
  for (volatile int forever = 1; forever;) continue;
  return 0;
}

#ifdef WITH_MISSING_IMPORT
int function_that_no_library_has(void);
KERNEL(unloadable) { return function_that_no_library_has(); }
#endif

// Fills its output with the first of its `sizes`.
KERNEL(fill_with_size) {
  const int32_t value = *(int32_t*)Data(args, count - 1);
  for (int64_t i = 0; i < Count(args, count - 2); ++i) ((int32_t*)Data(args, count - 2))[i] = value;
  return 0;
}

// Keeps the start of each row of a matrix of int32.
KERNEL(trim_rows) {
  const int64_t* from = ((DLTensor*)args[0].v_ptr)->shape;
  const int64_t* to = ((DLTensor*)args[1].v_ptr)->shape;
  for (int64_t row = 0; row < to[0]; ++row) {
    memcpy((int32_t*)Data(args, 1) + row * to[1], (int32_t*)Data(args, 0) + row * from[1], to[1] * 4);
  }
  return 0;
}

// Writes 64 bytes past the end of its output.
KERNEL(overrun) {
  ((volatile int32_t*)Data(args, count - 1))[Count(args, count - 1) + 15] = 0;
  return 0;
}

// A language model: the logits are the row of its first argument that a hash of the tokens in the
// next ones picks. The last output tells whether the last of those tokens is the highest.
KERNEL(next_logits) {
  const int64_t* shape = ((DLTensor*)args[0].v_ptr)->shape;
  int64_t hash = 0, token = 0;
  for (int list = 1; list < count - 2; ++list) {
    for (int64_t i = 0; i < Count(args, list); ++i) {
      token = ((int64_t*)Data(args, list))[i];
      hash = (hash * 31 + token + 1) % 1009;
    }
  }
  memcpy(Data(args, count - 2), (float*)Data(args, 0) + hash % shape[0] * shape[1], shape[1] * 4);
  *(int64_t*)Data(args, count - 1) = token == shape[1] - 1;
  return 0;
}

// Turns float32 into int64, and writes how many there are.
KERNEL(to_tokens) {
  for (int64_t i = 0; i < Count(args, 0); ++i) {
    ((int64_t*)Data(args, 1))[i] = (int64_t)((float*)Data(args, 0))[i];
  }
  *(int64_t*)Data(args, 2) = Count(args, 0);
  return 0;
}

KERNEL(count_elements) {
  *(int64_t*)Data(args, 1) = Count(args, 0);
  return 0;
}
