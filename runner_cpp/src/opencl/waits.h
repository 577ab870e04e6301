#ifndef TVMDEPLOY_OPENCL_WAITS_H_
#define TVMDEPLOY_OPENCL_WAITS_H_

#include <vector>

#include "package/plan.h"
#include "runtime/tensor_table.h"

namespace tvmdeploy::cl {

// For each step, whether the queue must drain before it. Nothing that is enqueued blocks, so that
// is when the step touches host memory which a queued copy has yet to fill, or overwrites host
// memory which a queued copy has yet to read.
std::vector<bool> PlanWaits(const Plan& plan);

// The same, decided while a plan runs whose path and sizes are not known beforehand.
class CopiesInFlight {
 public:
  CopiesInFlight(const Plan& plan, const TensorTable& tensors);

  bool MustWait(const Plan::Step& step) const;
  // For a step that has been enqueued.
  void Add(const Plan::Step& step);
  // For when the queue has drained.
  void Clear() { copies_.clear(); }

 private:
  // Beyond this, a wait is cheaper than the search.
  static constexpr size_t kMaxCopies = 256;

  struct Copy {
    const uint8_t* host;
    size_t size;
    bool is_upload;
  };

  const Plan& plan_;
  const TensorTable& tensors_;
  std::vector<Copy> copies_;
};

}  // namespace tvmdeploy::cl

#endif  // TVMDEPLOY_OPENCL_WAITS_H_
