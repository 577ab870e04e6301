#ifndef TVMDEPLOY_BASE_SCOPED_LOCK_H_
#define TVMDEPLOY_BASE_SCOPED_LOCK_H_

#include <pthread.h>

namespace tvmdeploy {

class ScopedLock {
 public:
  explicit ScopedLock(pthread_mutex_t& mutex) : mutex_(mutex) { pthread_mutex_lock(&mutex_); }
  ScopedLock(const ScopedLock&) = delete;
  ~ScopedLock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t& mutex_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_BASE_SCOPED_LOCK_H_
