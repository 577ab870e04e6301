// The headers in this folder are internal. Applications use tvm_runner.h.
#ifndef TVMDEPLOY_ERROR_H_
#define TVMDEPLOY_ERROR_H_

#include <stdexcept>
#include <string>

namespace tvmdeploy {

// The values are rtvm's exit codes. Only the library's callers interrupt a run.
enum class ErrorKind { kUsage = 2, kDevice = 3, kBadInput = 4, kInterrupted = 5 };

// Every expected failure. The message is one line that names the thing and the remedy.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_ERROR_H_
