#ifndef TVMDEPLOY_BASE_STOPWATCH_H_
#define TVMDEPLOY_BASE_STOPWATCH_H_

#include <chrono>

namespace tvmdeploy {

class Stopwatch {
 public:
  double ElapsedMs() const { return Milliseconds(Clock::now() - start_).count(); }

  // Returns the elapsed time and starts again.
  double LapMs() {
    const Clock::time_point previous = start_;
    start_ = Clock::now();
    return Milliseconds(start_ - previous).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Milliseconds = std::chrono::duration<double, std::milli>;

  Clock::time_point start_ = Clock::now();
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_BASE_STOPWATCH_H_
