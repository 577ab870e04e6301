#ifndef TVMDEPLOY_JNI_HANDLE_H_
#define TVMDEPLOY_JNI_HANDLE_H_

#include <jni.h>

#include <memory>
#include <optional>
#include <string>

#include "tvm_runner.hpp"

#define NATIVE(Result, name) extern "C" JNIEXPORT Result JNICALL Java_tvmdeploy_runner_Native_##name

namespace tvmdeploy::jni {

// What a Java session or generator points to.
struct Handle {
  const tvmr::Env* env = nullptr;  // Only used to open.
  tvmr::SessionOptions options;
  std::string program_cache, opencl_library, opencl_device, method, variant;
  std::shared_ptr<void> package_copy;
  // After the copy, which has to outlive them.
  std::optional<tvmr::Session> session;
  std::optional<tvmr::Generator> generator;
  std::string warnings;
};

inline Handle& HandleAt(jlong address) { return *reinterpret_cast<Handle*>(address); }

}  // namespace tvmdeploy::jni

#endif  // TVMDEPLOY_JNI_HANDLE_H_
