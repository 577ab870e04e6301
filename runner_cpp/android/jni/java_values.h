// Passing text, memory and exceptions between Java and C++.
//
// Text crosses as byte arrays of UTF-8. JNI's own strings are "modified UTF-8", which spells
// characters outside the BMP differently, and Android aborts on text that is not valid in it.
#ifndef TVMDEPLOY_JNI_JAVA_VALUES_H_
#define TVMDEPLOY_JNI_JAVA_VALUES_H_

#include <jni.h>

#include <string>
#include <string_view>
#include <vector>

namespace tvmdeploy::jni {

// Unwinds to the JNI boundary when a Java exception is pending already.
struct PendingException {};

// A null array gives an empty result.
std::string FromJava(JNIEnv* jni, jbyteArray bytes);
std::vector<int32_t> FromJava(JNIEnv* jni, jintArray values);
std::vector<float> FromJava(JNIEnv* jni, jfloatArray values);
jbyteArray ToJava(JNIEnv* jni, std::string_view bytes);
jlongArray ToJava(JNIEnv* jni, const int64_t* values, size_t count);
jintArray ToJava(JNIEnv* jni, const std::vector<int32_t>& values);
jfloatArray ToJava(JNIEnv* jni, const std::vector<float>& values);

// The address of a direct buffer, or of a primitive array that stays pinned while this lives.
// No JNI function may be called meanwhile. Memory.java has checked the offset.
class JavaMemory {
 public:
  enum Access { kRead, kWrite };

  JavaMemory(JNIEnv* jni, jobject owner, bool is_direct, jlong offset, Access access);
  JavaMemory(const JavaMemory&) = delete;
  JavaMemory& operator=(const JavaMemory&) = delete;
  ~JavaMemory();

  void* data() const { return static_cast<char*>(start_) + offset_; }

 private:
  JNIEnv* const jni_;
  const jarray array_;  // Null for a direct buffer.
  const jlong offset_;
  const Access access_;
  void* const start_;
};

// Within a catch block, makes the C++ exception a pending RunnerException.
void ThrowInJava(JNIEnv* jni) noexcept;

// Every native method runs inside this, since a C++ exception must not reach the VM.
template <class Function>
auto Guard(JNIEnv* jni, Function function) noexcept -> decltype(function()) {
  try {
    return function();
  } catch (...) {
    ThrowInJava(jni);
    return decltype(function())();
  }
}

}  // namespace tvmdeploy::jni

#endif  // TVMDEPLOY_JNI_JAVA_VALUES_H_
