#ifndef TVMDEPLOY_API_ENVIRONMENT_H_
#define TVMDEPLOY_API_ENVIRONMENT_H_

#include <memory>
#include <string>

#include "base/memory.h"
#include "tvm_runner.h"
#include "tvmdeploy/thread_pool.h"

namespace tvmdeploy {

// What sessions share. Any thread may use it.
class Environment {
 public:
  explicit Environment(const tvmr_env_options& options);

  ThreadPool& pool() const { return *pool_; }
  // Null if the application gave none.
  const Allocator* allocator() const { return allocator_.allocate ? &allocator_ : nullptr; }
  void Log(int32_t level, const std::string& message) const;

 private:
  const Allocator allocator_;
  const decltype(tvmr_env_options::log) log_;
  std::unique_ptr<ThreadPool> pool_;
};

}  // namespace tvmdeploy

struct tvmr_env {
  std::shared_ptr<const tvmdeploy::Environment> shared;
};

#endif  // TVMDEPLOY_API_ENVIRONMENT_H_
