#ifndef TVMDEPLOY_TOOLS_REQUEST_QUEUE_H_
#define TVMDEPLOY_TOOLS_REQUEST_QUEUE_H_

#include <pthread.h>

#include <list>

#include "base/file.h"
#include "generation/generator.h"
#include "requests.h"

namespace tvmdeploy {

// Reads standard input on a thread of its own, so that a cancel overtakes the requests before it.
class RequestQueue {
 public:
  // `generator` must outlive the queue. Throws Error.
  explicit RequestQueue(Generator& generator);
  RequestQueue(const RequestQueue&) = delete;
  ~RequestQueue();

  // Waits for a request, and leaves the generator cancelled only if a cancel came after that one.
  // None at the end of the input.
  std::optional<Request> Take();

 private:
  size_t ReadInput(char* buffer, size_t capacity) const;
  void ReadAll();

  Generator& generator_;
  FileDescriptor stop_reader_, stop_writer_;  // A pipe, which is closed to end the thread.
  pthread_t thread_;

  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;  // Guards the members below.
  pthread_cond_t changed_ = PTHREAD_COND_INITIALIZER;
  std::list<Request> waiting_;
  size_t cancelled_count_ = 0;  // Of the first that are waiting.
  bool has_ended_ = false;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TOOLS_REQUEST_QUEUE_H_
