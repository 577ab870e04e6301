// A test harness small enough that the runner needs no test library.
#ifndef TVMDEPLOY_TESTS_HARNESS_H_
#define TVMDEPLOY_TESTS_HARNESS_H_

#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "tvmdeploy/bytes.h"

namespace tvmdeploy {

bool RegisterTest(const char* name, void (*test)());
void Check(bool holds, const char* condition, const char* file, int line);

#define TEST(name)                                             \
  void name();                                                 \
  const bool name##_is_registered = RegisterTest(#name, name); \
  void name()

#define CHECK(...) \
  ::tvmdeploy::Check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

// A path in the folder that write_fixtures.py filled.
std::string FixturePath(const std::string& name);

// On the heap and of exact size, unlike a mapping, so that ASan sees any read past the end.
std::vector<uint8_t> HeapCopy(ByteSpan bytes);
std::vector<uint8_t> ReadFixture(const std::string& name);

inline ByteSpan SpanOf(const std::vector<uint8_t>& bytes) { return {bytes.data(), bytes.size()}; }

// Whether `action` throws an exception whose message contains `expected`.
template <class Action>
bool Throws(std::string_view expected, Action action) {
  try {
    action();
  } catch (const std::exception& error) {
    return std::string_view(error.what()).find(expected) != std::string_view::npos;
  }
  return false;
}

// How many times the calling thread has used operator new.
size_t AllocationCount();

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TESTS_HARNESS_H_
