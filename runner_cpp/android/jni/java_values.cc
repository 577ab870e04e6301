#include "java_values.h"

#include <new>

#include "tvm_runner.hpp"

namespace tvmdeploy::jni {
namespace {

template <class Value>
Value RequireMade(Value value) {
  if (value == nullptr) throw PendingException();
  return value;
}

// proguard.txt keeps the names that this looks up.
void ThrowRunnerException(JNIEnv* jni, tvmr_status status, const char* message) noexcept {
  try {
    jclass type = RequireMade(jni->FindClass("tvmdeploy/runner/RunnerException"));
    jmethodID constructor = RequireMade(jni->GetMethodID(type, "<init>", "(I[B)V"));
    jvalue arguments[2];
    arguments[0].i = status;
    arguments[1].l = ToJava(jni, message);
    jni->Throw(static_cast<jthrowable>(RequireMade(jni->NewObjectA(type, constructor, arguments))));
  } catch (const PendingException&) {
    // The VM's own error, such as OutOfMemoryError, is thrown instead.
  }
}

}  // namespace

std::string FromJava(JNIEnv* jni, jbyteArray bytes) {
  if (bytes == nullptr) return {};
  const jsize size = jni->GetArrayLength(bytes);
  std::string copy(size, '\0');
  jni->GetByteArrayRegion(bytes, 0, size, reinterpret_cast<jbyte*>(copy.data()));
  return copy;
}

jbyteArray ToJava(JNIEnv* jni, std::string_view bytes) {
  const auto size = static_cast<jsize>(bytes.size());
  jbyteArray array = RequireMade(jni->NewByteArray(size));
  jni->SetByteArrayRegion(array, 0, size, reinterpret_cast<const jbyte*>(bytes.data()));
  return array;
}

jlongArray ToJava(JNIEnv* jni, const int64_t* values, size_t count) {
  const auto size = static_cast<jsize>(count);
  jlongArray array = RequireMade(jni->NewLongArray(size));
  if (size != 0) jni->SetLongArrayRegion(array, 0, size, reinterpret_cast<const jlong*>(values));
  return array;
}

std::vector<int32_t> FromJava(JNIEnv* jni, jintArray values) {
  const jsize size = values != nullptr ? jni->GetArrayLength(values) : 0;
  std::vector<int32_t> copy(size);
  if (size != 0) jni->GetIntArrayRegion(values, 0, size, copy.data());
  return copy;
}

jintArray ToJava(JNIEnv* jni, const std::vector<int32_t>& values) {
  const auto size = static_cast<jsize>(values.size());
  jintArray array = RequireMade(jni->NewIntArray(size));
  if (size != 0) jni->SetIntArrayRegion(array, 0, size, values.data());
  return array;
}

std::vector<float> FromJava(JNIEnv* jni, jfloatArray values) {
  const jsize size = values != nullptr ? jni->GetArrayLength(values) : 0;
  std::vector<float> copy(size);
  if (size != 0) jni->GetFloatArrayRegion(values, 0, size, copy.data());
  return copy;
}

jfloatArray ToJava(JNIEnv* jni, const std::vector<float>& values) {
  const auto size = static_cast<jsize>(values.size());
  jfloatArray array = RequireMade(jni->NewFloatArray(size));
  if (size != 0) jni->SetFloatArrayRegion(array, 0, size, values.data());
  return array;
}

JavaMemory::JavaMemory(JNIEnv* jni, jobject owner, bool is_direct, jlong offset, Access access)
    : jni_(jni),
      array_(is_direct ? nullptr : static_cast<jarray>(owner)),
      offset_(offset),
      access_(access),
      start_(is_direct ? jni->GetDirectBufferAddress(owner)
                       : jni->GetPrimitiveArrayCritical(array_, nullptr)) {
  if (start_ != nullptr) return;
  if (jni->ExceptionCheck()) throw PendingException();
  throw tvmr::Error(TVMR_ERROR_DEVICE,
                    "The VM gave no address for a buffer or array. Free some memory.");
}

JavaMemory::~JavaMemory() {
  if (array_ == nullptr) return;
  jni_->ReleasePrimitiveArrayCritical(array_, start_, access_ == kWrite ? 0 : JNI_ABORT);
}

void ThrowInJava(JNIEnv* jni) noexcept {
  try {
    throw;
  } catch (const PendingException&) {
  } catch (const tvmr::Error& error) {
    ThrowRunnerException(jni, error.status(), error.what());
  } catch (const std::bad_alloc&) {
    ThrowRunnerException(jni, TVMR_ERROR_DEVICE, "Ran out of memory. Free some on the device.");
  } catch (const std::exception& error) {
    ThrowRunnerException(jni, TVMR_ERROR_INTERNAL, error.what());
  }
}

}  // namespace tvmdeploy::jni
