// The native methods of Native.java that serve a Generator.
#include <algorithm>

#include "handle.h"
#include "java_values.h"

using namespace tvmdeploy::jni;

namespace {

tvmr::Generator& GeneratorAt(jlong address) { return *HandleAt(address).generator; }

}  // namespace

NATIVE(jlong, createGenerator)(JNIEnv* jni, jclass, jlong session) {
  return Guard(jni, [&] {
    auto handle = std::make_unique<Handle>();
    handle->package_copy = HandleAt(session).package_copy;
    handle->generator.emplace(*HandleAt(session).session);
    return reinterpret_cast<jlong>(handle.release());
  });
}

NATIVE(jlongArray, generatorSizes)(JNIEnv* jni, jclass, jlong handle) {
  return Guard(jni, [&] {
    const tvmr::GeneratorInfo info = GeneratorAt(handle).Info();
    const int64_t sizes[] = {static_cast<int64_t>(info.context),
                             static_cast<int64_t>(info.vocabulary), info.source,
                             static_cast<int64_t>(info.max_source)};
    return ToJava(jni, sizes, 4);
  });
}

NATIVE(jintArray, stopTokens)(JNIEnv* jni, jclass, jlong handle) {
  return Guard(jni, [&] {
    const tvmr::GeneratorInfo info = GeneratorAt(handle).Info();
    return ToJava(jni, tvmr::Tokens(info.stop_tokens, info.stop_tokens + info.stop_token_count));
  });
}

NATIVE(jbyteArray, fileNameAt)(JNIEnv* jni, jclass, jlong handle, jint index) {
  return Guard(jni, [&] {
    const tvmr::GeneratorInfo info = GeneratorAt(handle).Info();
    return static_cast<size_t>(index) < info.file_count ? ToJava(jni, info.files[index]) : nullptr;
  });
}

NATIVE(jint, readFile)(JNIEnv* jni, jclass, jlong handle, jbyteArray name, jlong from,
                       jbyteArray to, jint offset, jint size) {
  return Guard(jni, [&] {
    const std::string_view part = GeneratorAt(handle).File(FromJava(jni, name)).substr(from, size);
    const auto count = static_cast<jint>(part.size());
    jni->SetByteArrayRegion(to, offset, count, reinterpret_cast<const jbyte*>(part.data()));
    return count;
  });
}

NATIVE(void, encodeTokens)(JNIEnv* jni, jclass, jlong handle, jintArray tokens) {
  Guard(jni, [&] { GeneratorAt(handle).EncodeTokens(FromJava(jni, tokens)); });
}

NATIVE(void, encodeAudio)(JNIEnv* jni, jclass, jlong handle, jfloatArray samples) {
  Guard(jni, [&] {
    // Pinning the array would hold up the garbage collector for the whole run.
    const std::vector<float> copy = FromJava(jni, samples);
    GeneratorAt(handle).EncodeAudio(copy.data(), copy.size());
  });
}

NATIVE(void, append)(JNIEnv* jni, jclass, jlong handle, jintArray tokens) {
  Guard(jni, [&] { GeneratorAt(handle).Append(FromJava(jni, tokens)); });
}

NATIVE(jfloatArray, score)(JNIEnv* jni, jclass, jlong handle, jintArray tokens) {
  return Guard(jni, [&] { return ToJava(jni, GeneratorAt(handle).Score(FromJava(jni, tokens))); });
}

NATIVE(jint, generate)(JNIEnv* jni, jclass, jlong handle, jint max_tokens, jdouble temperature,
                       jint top_k, jdouble top_p, jintArray stop_tokens, jintArray allowed_tokens,
                       jobject listener) {
  return Guard(jni, [&] {
    tvmr::Generator& generator = GeneratorAt(handle);
    tvmr_sampling sampling = generator.Info().sampling;
    if (temperature >= 0) sampling.temperature = temperature;
    if (top_k >= 0) sampling.top_k = top_k;
    if (top_p >= 0) sampling.top_p = top_p;
    const tvmr::Tokens stops = FromJava(jni, stop_tokens), allowed = FromJava(jni, allowed_tokens);
    tvmr::GenerateOptions options;
    options.max_tokens = std::max(max_tokens, 0);
    options.sampling = &sampling;
    options.stop_tokens = stops.empty() ? nullptr : stops.data();
    options.stop_token_count = stops.size();
    options.ignore_stop_tokens = stop_tokens != nullptr && stops.empty();
    options.allowed_tokens = allowed.empty() ? nullptr : allowed.data();
    options.allowed_token_count = allowed.size();
    // proguard.txt keeps this name.
    jmethodID on_token = jni->GetMethodID(jni->GetObjectClass(listener), "onToken", "(I)Z");
    if (on_token == nullptr) throw PendingException();
    return generator.Generate(options, [&](jint token) {
      const bool goes_on = jni->CallBooleanMethod(listener, on_token, token);
      return !jni->ExceptionCheck() && goes_on;  // The VM throws it when this method returns.
    });
  });
}

NATIVE(jfloatArray, logits)(JNIEnv* jni, jclass, jlong handle) {
  return Guard(jni, [&] { return ToJava(jni, GeneratorAt(handle).Logits()); });
}

NATIVE(jintArray, history)(JNIEnv* jni, jclass, jlong handle) {
  return Guard(jni, [&] { return ToJava(jni, GeneratorAt(handle).History()); });
}

NATIVE(void, rewind)(JNIEnv* jni, jclass, jlong handle, jint length) {
  Guard(jni, [&] { GeneratorAt(handle).Rewind(length); });
}

NATIVE(void, reset)(JNIEnv* jni, jclass, jlong handle) {
  Guard(jni, [&] { GeneratorAt(handle).Reset(); });
}

NATIVE(void, seedGenerator)(JNIEnv* jni, jclass, jlong handle, jlong seed) {
  Guard(jni, [&] { GeneratorAt(handle).Seed(seed); });
}

NATIVE(void, setCancelled)(JNIEnv*, jclass, jlong handle, jboolean is_cancelled) {
  is_cancelled ? GeneratorAt(handle).Cancel() : GeneratorAt(handle).WithdrawCancel();
}
