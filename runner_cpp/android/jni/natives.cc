// The native methods of Native.java, which documents them. The Java classes check every argument,
// and let one thread at a time use a session.
#include <jni.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "handle.h"
#include "java_values.h"

namespace tvmdeploy::jni {
namespace {

// Sessions share an environment and so its log, which is called on the thread that has the session.
thread_local Handle* logging_handle = nullptr;

void Log(void* /*user_data*/, int32_t level, const char* message) noexcept {
  if (level != TVMR_LOG_WARNING || logging_handle == nullptr) return;
  try {
    logging_handle->warnings.append(message).push_back('\n');
  } catch (const std::bad_alloc&) {
    // A callback must not throw, and the warning is not worth failing for.
  }
}

class ScopedLogging {
 public:
  explicit ScopedLogging(Handle& handle) { logging_handle = &handle; }
  ~ScopedLogging() { logging_handle = nullptr; }
};

// A copy of the key that does not stay behind on the stack.
class Key {
 public:
  Key(JNIEnv* jni, jbyteArray key) : size_(key != nullptr ? TVMR_KEY_SIZE : 0) {
    if (key != nullptr) jni->GetByteArrayRegion(key, 0, size_, reinterpret_cast<jbyte*>(bytes_));
  }
  ~Key() {
    for (volatile uint8_t& byte : bytes_) byte = 0;
  }

  tvmr::SessionOptions AddedTo(tvmr::SessionOptions options) const {
    options.key = size_ != 0 ? bytes_ : nullptr;
    options.key_size = size_;
    return options;
  }

 private:
  const jsize size_;
  uint8_t bytes_[TVMR_KEY_SIZE] = {};
};

tvmr::Session& SessionAt(jlong address) { return *HandleAt(address).session; }

template <class Function>
void Open(JNIEnv* jni, jlong address, jbyteArray key, Function open) {
  Guard(jni, [&] {
    Handle& handle = HandleAt(address);
    const ScopedLogging logging(handle);
    const Key secret(jni, key);
    handle.session.emplace(open(*handle.env, secret.AddedTo(handle.options)));
  });
}

tvmr::TensorInfo InfoOf(jlong handle, jboolean is_output, jint index) {
  return is_output ? SessionAt(handle).OutputInfo(index) : SessionAt(handle).InputInfo(index);
}

const char* OrNull(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }

}  // namespace
}  // namespace tvmdeploy::jni

using namespace tvmdeploy::jni;

// ---- Opening and closing ----

NATIVE(jlong, createEnvironment)(JNIEnv* jni, jclass, jint threads) {
  return Guard(jni, [&] {
    tvmr::EnvOptions options;
    options.threads = threads;
    options.log = Log;
    return reinterpret_cast<jlong>(new tvmr::Env(options));
  });
}

NATIVE(void, releaseEnvironment)(JNIEnv*, jclass, jlong environment) {
  delete reinterpret_cast<tvmr::Env*>(environment);
}

NATIVE(jlong, create)(JNIEnv* jni, jclass, jlong environment, jboolean use_opencl,
                      jboolean verify_weights, jlong memory_limit, jbyteArray program_cache,
                      jbyteArray opencl_library, jbyteArray opencl_device, jbyteArray method,
                      jbyteArray variant) {
  return Guard(jni, [&] {
    auto handle = std::make_unique<Handle>();
    handle->env = reinterpret_cast<const tvmr::Env*>(environment);
    handle->program_cache = FromJava(jni, program_cache);
    handle->opencl_library = FromJava(jni, opencl_library);
    handle->opencl_device = FromJava(jni, opencl_device);
    handle->method = FromJava(jni, method);
    handle->variant = FromJava(jni, variant);
    handle->options.device = use_opencl ? TVMR_DEVICE_OPENCL : TVMR_DEVICE_CPU;
    handle->options.skip_weight_check = !verify_weights;
    handle->options.memory_limit = memory_limit;
    handle->options.program_cache = OrNull(handle->program_cache);
    handle->options.opencl_library = OrNull(handle->opencl_library);
    handle->options.opencl_device = OrNull(handle->opencl_device);
    handle->options.method = OrNull(handle->method);
    handle->options.variant = OrNull(handle->variant);
    return reinterpret_cast<jlong>(handle.release());
  });
}

NATIVE(jlong, share)(JNIEnv* jni, jclass, jlong other, jbyteArray method, jbyteArray variant) {
  return Guard(jni, [&] {
    auto handle = std::make_unique<Handle>();
    const ScopedLogging logging(*handle);
    handle->method = FromJava(jni, method);
    handle->variant = FromJava(jni, variant);
    handle->package_copy = HandleAt(other).package_copy;
    handle->session = SessionAt(other).Share(OrNull(handle->method), OrNull(handle->variant));
    return reinterpret_cast<jlong>(handle.release());
  });
}

NATIVE(void, openPath)(JNIEnv* jni, jclass, jlong handle, jbyteArray key, jbyteArray path) {
  Open(jni, handle, key, [&](const tvmr::Env& env, const tvmr::SessionOptions& options) {
    return tvmr::Session::Open(env, FromJava(jni, path), options);
  });
}

NATIVE(void, openDescriptor)(JNIEnv* jni, jclass, jlong handle, jbyteArray key, jint descriptor,
                             jlong offset, jlong size) {
  Open(jni, handle, key, [&](const tvmr::Env& env, const tvmr::SessionOptions& options) {
    return tvmr::Session::OpenFd(env, descriptor, offset, size, options);
  });
}

NATIVE(void, openBorrowed)(JNIEnv* jni, jclass, jlong handle, jbyteArray key, jobject buffer,
                           jlong offset, jlong size) {
  Open(jni, handle, key, [&](const tvmr::Env& env, const tvmr::SessionOptions& options) {
    const JavaMemory package(jni, buffer, true, offset, JavaMemory::kRead);
    return tvmr::Session::OpenMemory(env, package.data(), size, options);
  });
}

NATIVE(void, openCopy)(JNIEnv* jni, jclass, jlong handle, jbyteArray key, jobject owner,
                       jboolean is_direct, jlong offset, jlong size) {
  Open(jni, handle, key, [&](const tvmr::Env& env, const tvmr::SessionOptions& options) {
    void* copy = nullptr;
    if (posix_memalign(&copy, TVMR_ALIGNMENT, size) != 0) throw std::bad_alloc();
    HandleAt(handle).package_copy.reset(copy, std::free);
    std::memcpy(copy, JavaMemory(jni, owner, is_direct, offset, JavaMemory::kRead).data(), size);
    tvmr::Session session = tvmr::Session::OpenMemory(env, copy, size, options);
    if (options.key != nullptr) HandleAt(handle).package_copy.reset();  // It is decrypted.
    return session;
  });
}

NATIVE(void, release)(JNIEnv*, jclass, jlong handle) { delete &HandleAt(handle); }

// ---- Metadata ----

NATIVE(jbyteArray, takeWarnings)(JNIEnv* jni, jclass, jlong handle) {
  return Guard(jni, [&] {
    std::string& warnings = HandleAt(handle).warnings;
    return warnings.empty() ? nullptr : ToJava(jni, std::exchange(warnings, {}));
  });
}

NATIVE(jint, threads)(JNIEnv* jni, jclass, jlong handle) {
  return Guard(jni, [&] { return SessionAt(handle).Info().threads; });
}

NATIVE(jbyteArray, method)(JNIEnv* jni, jclass, jlong handle) {
  return Guard(jni, [&] { return ToJava(jni, SessionAt(handle).Info().method); });
}

NATIVE(jbyteArray, variant)(JNIEnv* jni, jclass, jlong handle) {
  return Guard(jni, [&] { return ToJava(jni, SessionAt(handle).Info().variant); });
}

NATIVE(jbyteArray, methodAt)(JNIEnv* jni, jclass, jlong handle, jint index) {
  return Guard(jni, [&] {
    const tvmr::SessionInfo info = SessionAt(handle).Info();
    const bool exists = static_cast<size_t>(index) < info.method_count;
    return exists ? ToJava(jni, info.methods[index]) : nullptr;
  });
}

NATIVE(jbyteArray, openClDevice)(JNIEnv* jni, jclass, jlong handle) {
  return Guard(jni, [&] {
    const tvmr::SessionInfo info = SessionAt(handle).Info();
    return info.device == TVMR_DEVICE_OPENCL ? ToJava(jni, info.opencl_device) : nullptr;
  });
}

NATIVE(jbyteArray, fallbackReason)(JNIEnv* jni, jclass, jlong handle) {
  return Guard(jni, [&] {
    const char* reason = SessionAt(handle).Info().fallback_reason;
    return *reason != '\0' ? ToJava(jni, reason) : nullptr;
  });
}

NATIVE(jint, tensorCount)(JNIEnv* jni, jclass, jlong handle, jboolean is_output) {
  return Guard(jni, [&] {
    const tvmr::SessionInfo info = SessionAt(handle).Info();
    return static_cast<jint>(is_output ? info.output_count : info.input_count);
  });
}

NATIVE(jbyteArray, tensorName)(JNIEnv* jni, jclass, jlong handle, jboolean is_output, jint index) {
  return Guard(jni, [&] { return ToJava(jni, InfoOf(handle, is_output, index).name); });
}

NATIVE(jbyteArray, tensorType)(JNIEnv* jni, jclass, jlong handle, jboolean is_output, jint index) {
  return Guard(jni, [&] { return ToJava(jni, InfoOf(handle, is_output, index).dtype); });
}

NATIVE(jlongArray, tensorShape)(JNIEnv* jni, jclass, jlong handle, jboolean is_output, jint index) {
  return Guard(jni, [&] {
    const tvmr::TensorInfo info = InfoOf(handle, is_output, index);
    return ToJava(jni, info.shape, info.rank);
  });
}

NATIVE(jlongArray, axisRange)(JNIEnv* jni, jclass, jlong handle, jboolean is_output, jint index,
                              jint axis) {
  return Guard(jni, [&] {
    const tvmr::Session& session = SessionAt(handle);
    const tvmr::AxisInfo info =
        is_output ? session.OutputAxis(index, axis) : session.InputAxis(index, axis);
    const int64_t range[] = {info.min, info.max};
    return ToJava(jni, range, 2);
  });
}

// ---- Running ----

NATIVE(void, setInput)(JNIEnv* jni, jclass, jlong handle, jint index, jlongArray shape,
                       jobject owner, jboolean is_direct, jlong offset, jlong size) {
  Guard(jni, [&] {
    std::vector<int64_t> extents(shape != nullptr ? jni->GetArrayLength(shape) : 0);
    if (!extents.empty()) {
      jni->GetLongArrayRegion(shape, 0, static_cast<jsize>(extents.size()),
                              reinterpret_cast<jlong*>(extents.data()));
    }
    const JavaMemory source(jni, owner, is_direct, offset, JavaMemory::kRead);
    shape != nullptr ? SessionAt(handle).SetInput(index, source.data(), size, extents)
                     : SessionAt(handle).SetInput(index, source.data(), size);
  });
}

NATIVE(void, interrupt)(JNIEnv*, jclass, jlong handle) { SessionAt(handle).Interrupt(); }

NATIVE(void, seed)(JNIEnv* jni, jclass, jlong handle, jlong seed) {
  Guard(jni, [&] { SessionAt(handle).Seed(seed); });
}

NATIVE(void, run)(JNIEnv* jni, jclass, jlong handle) {
  Guard(jni, [&] {
    const ScopedLogging logging(HandleAt(handle));
    SessionAt(handle).Run();
  });
}

NATIVE(jlongArray, outputShape)(JNIEnv* jni, jclass, jlong handle, jint index) {
  return Guard(jni, [&] {
    const std::vector<int64_t> shape = SessionAt(handle).OutputShape(index);
    return ToJava(jni, shape.data(), shape.size());
  });
}

NATIVE(jlong, getOutput)(JNIEnv* jni, jclass, jlong handle, jint index, jobject owner,
                         jboolean is_direct, jlong offset, jlong capacity) {
  return Guard(jni, [&] {
    const JavaMemory destination(jni, owner, is_direct, offset, JavaMemory::kWrite);
    return static_cast<jlong>(SessionAt(handle).GetOutput(index, destination.data(), capacity));
  });
}

NATIVE(jint, bind)(JNIEnv* jni, jclass, jlong handle, jboolean is_output, jint index,
                   jobject buffer) {
  return Guard(jni, [&] {
    auto* start = static_cast<char*>(JavaMemory(jni, buffer, true, 0, JavaMemory::kWrite).data());
    const auto offset = static_cast<jint>(-reinterpret_cast<uintptr_t>(start) % TVMR_ALIGNMENT);
    const size_t size = InfoOf(handle, is_output, index).size;
    is_output ? SessionAt(handle).BindOutput(index, start + offset, size)
              : SessionAt(handle).BindInput(index, start + offset, size);
    return offset;
  });
}

NATIVE(void, copyToBuffer)(JNIEnv* jni, jclass, jobject buffer, jobject owner, jboolean is_direct,
                           jlong offset, jlong size) {
  Guard(jni, [&] {
    const JavaMemory destination(jni, buffer, true, 0, JavaMemory::kWrite);
    const JavaMemory source(jni, owner, is_direct, offset, JavaMemory::kRead);
    std::memmove(destination.data(), source.data(), size);
  });
}

NATIVE(void, bindState)(JNIEnv* jni, jclass, jlong handle, jint output, jint input) {
  Guard(jni, [&] { SessionAt(handle).BindState(output, input); });
}

NATIVE(void, resetState)(JNIEnv* jni, jclass, jlong handle) {
  Guard(jni, [&] { SessionAt(handle).ResetState(); });
}
