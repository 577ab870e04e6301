#include "request_queue.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/scoped_lock.h"
#include "base/text.h"

namespace tvmdeploy {

RequestQueue::RequestQueue(Generator& generator) : generator_(generator) {
  const auto entry = [](void* self) -> void* {
    static_cast<RequestQueue*>(self)->ReadAll();
    return nullptr;
  };
  int ends[2] = {-1, -1};
  int status = pipe2(ends, O_CLOEXEC) == 0 ? 0 : errno;
  stop_reader_.Reset(ends[0]);
  stop_writer_.Reset(ends[1]);
  if (status == 0) status = pthread_create(&thread_, nullptr, entry, this);
  if (status != 0) {
    Fail(ErrorKind::kDevice, "Cannot start the thread that reads requests: ", std::strerror(status),
         ". End other programs on the device.");
  }
}

RequestQueue::~RequestQueue() {
  stop_writer_.Reset();
  pthread_join(thread_, nullptr);
}

size_t RequestQueue::ReadInput(char* buffer, size_t capacity) const {
  while (true) {
    pollfd files[] = {{STDIN_FILENO, POLLIN, 0}, {stop_reader_.get(), POLLIN, 0}};
    if (poll(files, 2, -1) > 0) {
      const ssize_t count = files[1].revents != 0 ? 0 : read(STDIN_FILENO, buffer, capacity);
      if (count >= 0) return static_cast<size_t>(count);
    }
    if (errno != EINTR && errno != EAGAIN) return 0;
  }
}

void RequestQueue::ReadAll() {
  const GenerativeModel& model = generator_.model();
  const bool takes_audio = model.description().source == Source::kAudio;
  RequestReader reader(
      [this](char* buffer, size_t capacity) { return ReadInput(buffer, capacity); },
      model.description().sampling,
      takes_audio ? static_cast<size_t>(model.source_range().max) : 0);
  for (bool goes_on = true; goes_on;) {
    std::optional<Request> request = reader.Next();
    const ScopedLock lock(mutex_);
    if (!request) {
      has_ended_ = true;
      goes_on = false;
    } else if (!request->refusal && request->op == Request::Op::kCancel) {
      cancelled_count_ = waiting_.size();
      generator_.SetCancelled(true);
    } else {
      waiting_.push_back(std::move(*request));
    }
    pthread_cond_broadcast(&changed_);
  }
}

std::optional<Request> RequestQueue::Take() {
  const ScopedLock lock(mutex_);
  while (waiting_.empty() && !has_ended_) pthread_cond_wait(&changed_, &mutex_);
  if (waiting_.empty()) return std::nullopt;
  generator_.SetCancelled(cancelled_count_ != 0);
  if (cancelled_count_ != 0) --cancelled_count_;
  Request request = std::move(waiting_.front());
  waiting_.pop_front();
  return request;
}

}  // namespace tvmdeploy
