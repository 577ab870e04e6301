/* Stands in for a Java VM where there is none, such as under a bare bionic. It opens the JNI
 * library and runs a package once, with the calls that Session.java makes, on a new thread.
 *
 *   cc -I$JDK/include -I$JDK/include/linux fake_vm.c -o fake_vm -ldl -pthread
 *   fake_vm libtvm_runner_jni.so PACKAGE INPUTS OUTPUTS [KEY_FILE]
 *
 * INPUTS holds the raw bytes of every input, in the model's order, and OUTPUTS gets those of every
 * output. KEY_FILE starts with 64 hex digits. With FAKE_VM_PROGRAM_CACHE=FILE it runs on OpenCL.
 *
 * It prints "cpu" or the OpenCL device's name. After an exception, it prints the message on
 * standard error and exits with the tvmr_status. Its own failures exit with 70.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <jni.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kThreads = 2, kKeyBytes = 32, kOwnFailure = 70 };

static void PrintLine(int descriptor, const char* text, size_t size) {
  if (write(descriptor, text, size) < 0 || write(descriptor, "\n", 1) < 0) _exit(kOwnFailure);
}

static void Require(int condition, const char* message) {
  if (condition) return;
  PrintLine(2, message, strlen(message));
  _exit(kOwnFailure);
}

/* ---- The VM. Every object is an Object, and none is freed. ---- */

typedef struct {
  size_t size; /* In bytes. */
  char* data;
  int status; /* Of an exception, whose data is its message. */
} Object;

static Object* NewObject(size_t size, const void* data) {
  Object* object = malloc(sizeof(Object) + size);
  Require(object != NULL, "out of memory");
  *object = (Object){size, (char*)(object + 1), 0};
  if (data != NULL) memcpy(object->data, data, size);
  return object;
}

static Object* At(jobject object) { return (Object*)object; }
static jobject Text(const char* text) { return text ? (jobject)NewObject(strlen(text), text) : 0; }

static jsize GetArrayLength(JNIEnv* jni, jarray array) { return At(array)->size; }
static jbyteArray NewByteArray(JNIEnv* jni, jsize count) { return (jobject)NewObject(count, NULL); }
static jlongArray NewLongArray(JNIEnv* jni, jsize count) { return NewByteArray(jni, 8 * count); }
static void GetBytes(JNIEnv* jni, jbyteArray array, jsize start, jsize count, jbyte* to) {
  memcpy(to, At(array)->data + start, count);
}
static void SetBytes(JNIEnv* jni, jbyteArray array, jsize start, jsize count, const jbyte* from) {
  memcpy(At(array)->data + start, from, count);
}
static void SetLongs(JNIEnv* jni, jlongArray array, jsize start, jsize count, const jlong* from) {
  SetBytes(jni, array, 8 * start, 8 * count, (const jbyte*)from);
}
static void* Pin(JNIEnv* jni, jarray array, jboolean* is_copy) { return At(array)->data; }
static void Unpin(JNIEnv* jni, jarray array, void* data, jint mode) {}
static jclass FindClass(JNIEnv* jni, const char* name) { return Text(name); }
static jmethodID GetMethodID(JNIEnv* jni, jclass type, const char* name, const char* signature) {
  return (jmethodID)Text(name);
}
static jobject NewException(JNIEnv* jni, jclass type, jmethodID method, const jvalue* arguments) {
  At(arguments[1].l)->status = arguments[0].i;
  return arguments[1].l;
}
static jint Throw(JNIEnv* jni, jthrowable exception) {
  PrintLine(2, At(exception)->data, At(exception)->size);
  _exit(At(exception)->status);
}

static const struct JNINativeInterface_ kFunctions = {
    .GetArrayLength = GetArrayLength,
    .NewByteArray = NewByteArray,
    .NewLongArray = NewLongArray,
    .GetByteArrayRegion = GetBytes,
    .SetByteArrayRegion = SetBytes,
    .SetLongArrayRegion = SetLongs,
    .GetPrimitiveArrayCritical = Pin,
    .ReleasePrimitiveArrayCritical = Unpin,
    .FindClass = FindClass,
    .GetMethodID = GetMethodID,
    .NewObjectA = NewException,
    .Throw = Throw,
};

/* ---- The app ---- */

static JNIEnv vm = &kFunctions;
static void* library;

static void* Find(const char* name) {
  void* function = dlsym(library, name);
  if (function == NULL) Require(0, dlerror());
  return function;
}

/* NATIVE(result, name, parameters...)(ENV, arguments...) calls a method of Native.java. */
#define NATIVE(Result, name, ...) \
  ((Result (*)(JNIEnv*, jclass, __VA_ARGS__))Find("Java_tvmdeploy_runner_Native_" #name))
#define ENV &vm, NULL

static void ReadExactly(int descriptor, char* data, size_t size) {
  for (ssize_t count; size != 0; data += count, size -= count) {
    count = read(descriptor, data, size);
    Require(count > 0, "the inputs or the key are unreadable or too short");
  }
}

static jobject ReadKey(const char* path) {
  char digits[2 * kKeyBytes];
  ReadExactly(open(path, O_RDONLY), digits, sizeof digits);
  Object* key = NewObject(kKeyBytes, NULL);
  for (int i = 0; i < kKeyBytes; ++i) {
    const char pair[] = {digits[2 * i], digits[2 * i + 1], '\0'};
    key->data[i] = (char)strtoll(pair, NULL, 16);
  }
  return (jobject)key;
}

static Object* RoomFor(jlong session, jboolean is_output, jint index) {
  const Object* type =
      At(NATIVE(jobject, tensorType, jlong, jboolean, jint)(ENV, session, is_output, index));
  const Object* shape =
      At(NATIVE(jobject, tensorShape, jlong, jboolean, jint)(ENV, session, is_output, index));
  size_t bits = 0; /* A type's name ends with them, except for bool. */
  for (size_t i = 0; i < type->size; ++i) {
    if (type->data[i] <= '9') bits = 10 * bits + (type->data[i] - '0');
  }
  size_t size = bits != 0 ? bits / 8 : 1;
  for (size_t i = 0; i < shape->size / 8; ++i) size *= ((const jlong*)shape->data)[i];
  return NewObject(size, NULL);
}

static jint TensorCount(jlong session, jboolean is_output) {
  return NATIVE(jint, tensorCount, jlong, jboolean)(ENV, session, is_output);
}

static void SetInputs(jlong session, const char* path) {
  const int file = open(path, O_RDONLY);
  for (jint i = 0; i < TensorCount(session, JNI_FALSE); ++i) {
    Object* input = RoomFor(session, JNI_FALSE, i);
    ReadExactly(file, input->data, input->size);
    NATIVE(void, setInput, jlong, jint, jobject, jobject, jboolean, jlong, jlong)(
        ENV, session, i, NULL, (jobject)input, JNI_FALSE, 0, input->size);
  }
  char extra;
  Require(read(file, &extra, 1) == 0, "the inputs are too long");
}

static void SaveOutputs(jlong session, const char* path) {
  const int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
  for (jint i = 0; i < TensorCount(session, JNI_TRUE); ++i) {
    Object* output = RoomFor(session, JNI_TRUE, i);
    const jlong size = NATIVE(jlong, getOutput, jlong, jint, jobject, jboolean, jlong, jlong)(
        ENV, session, i, (jobject)output, JNI_FALSE, 0, output->size);
    Require(write(file, output->data, size) == size, "cannot write the outputs");
  }
}

static void* Run(void* argument_list) {
  char** arguments = argument_list;
  const char* cache = getenv("FAKE_VM_PROGRAM_CACHE");
  const jlong environment = NATIVE(jlong, createEnvironment, jint)(ENV, kThreads);
  const jlong session = NATIVE(jlong, create, jlong, jboolean, jboolean, jlong, jobject, jobject,
                               jobject, jobject, jobject)(ENV, environment, cache != NULL, JNI_TRUE,
                                                          0, Text(cache), NULL, NULL, NULL, NULL);
  NATIVE(void, openDescriptor, jlong, jobject, jint, jlong, jlong)(
      ENV, session, arguments[5] ? ReadKey(arguments[5]) : NULL, open(arguments[2], O_RDONLY), 0,
      0);
  SetInputs(session, arguments[3]);
  NATIVE(void, run, jlong)(ENV, session);
  SaveOutputs(session, arguments[4]);

  const Object* warnings = At(NATIVE(jobject, takeWarnings, jlong)(ENV, session));
  if (warnings != NULL) PrintLine(2, warnings->data, warnings->size - 1);
  const Object* device = At(NATIVE(jobject, openClDevice, jlong)(ENV, session));
  if (device == NULL) device = At(Text("cpu"));
  PrintLine(1, device->data, device->size);
  NATIVE(void, release, jlong)(ENV, session);
  NATIVE(void, releaseEnvironment, jlong)(ENV, environment);
  return NULL;
}

int main(int count, char** arguments) {
  Require(count == 5 || count == 6, "usage: fake_vm LIBRARY PACKAGE INPUTS OUTPUTS [KEY_FILE]");
  library = dlopen(arguments[1], RTLD_NOW);
  if (library == NULL) Require(0, dlerror());
  pthread_t thread;
  Require(pthread_create(&thread, NULL, Run, arguments) == 0, "cannot start a thread");
  return pthread_join(thread, NULL);
}
