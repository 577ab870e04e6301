#include "opencl/waits.h"

#include <algorithm>

namespace tvmdeploy::cl {
namespace {

bool OverlapsAny(const Plan& plan, size_t tensor, const std::vector<size_t>& others) {
  return std::any_of(others.begin(), others.end(),
                     [&](size_t other) { return plan.Overlap(tensor, other); });
}

}  // namespace

std::vector<bool> PlanWaits(const Plan& plan) {
  std::vector<bool> waits;
  std::vector<size_t> being_uploaded;
  std::vector<size_t> being_filled;
  for (const Plan::Step& step : plan.steps) {
    const bool is_queued = plan.IsQueued(step);
    bool must_wait = false;
    for (size_t i = 0; i < step.arguments.size(); ++i) {
      const size_t tensor = step.arguments[i];
      const bool is_written = i >= step.input_count;
      // The queue's order protects a download. It does not protect an upload, whose source a driver
      // may read as soon as it is enqueued.
      if (plan.IsOnOpenCl(tensor) || (is_queued && is_written)) continue;
      must_wait = must_wait || OverlapsAny(plan, tensor, being_filled) ||
                  (is_written && OverlapsAny(plan, tensor, being_uploaded));
    }
    waits.push_back(must_wait);
    if (must_wait) {
      being_uploaded.clear();
      being_filled.clear();
    }
    if (is_queued && step.kind == Plan::Step::Kind::kCopy) {
      if (!plan.IsOnOpenCl(step.arguments[0])) being_uploaded.push_back(step.arguments[0]);
      if (!plan.IsOnOpenCl(step.arguments[1])) being_filled.push_back(step.arguments[1]);
    }
  }
  return waits;
}

CopiesInFlight::CopiesInFlight(const Plan& plan, const TensorTable& tensors)
    : plan_(plan), tensors_(tensors) {
  if (plan.is_open) copies_.reserve(kMaxCopies);
}

bool CopiesInFlight::MustWait(const Plan::Step& step) const {
  if (copies_.size() == kMaxCopies) return true;
  for (size_t i = 0; !copies_.empty() && i < step.arguments.size(); ++i) {
    const size_t tensor = step.arguments[i];
    const bool is_written = i >= step.input_count;
    if (plan_.IsOnOpenCl(tensor) || (is_written && plan_.IsQueued(step))) continue;
    const uint8_t* start = tensors_.data(tensor);
    const uint8_t* end = start + tensors_.byte_count(tensor);
    for (const Copy& copy : copies_) {
      if (copy.is_upload && !is_written) continue;
      if (std::max(start, copy.host) < std::min(end, copy.host + copy.size)) return true;
    }
  }
  return false;
}

void CopiesInFlight::Add(const Plan::Step& step) {
  for (size_t i = 0; i < step.arguments.size(); ++i) {
    const size_t tensor = step.arguments[i];
    if (plan_.IsOnOpenCl(tensor)) continue;
    copies_.push_back({tensors_.data(tensor), tensors_.byte_count(tensor), i == 0});
  }
}

}  // namespace tvmdeploy::cl
