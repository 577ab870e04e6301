// The process's peak resident memory, whatever the page cache holds.
#ifndef TVMDEPLOY_TOOLS_PEAK_MEMORY_H_
#define TVMDEPLOY_TOOLS_PEAK_MEMORY_H_

#include <cstdint>

#include "tvmdeploy/package.h"
#include "tvmdeploy/session.h"

namespace tvmdeploy {

// One read of a mapped file makes a whole folio of the page cache resident. That is up to 2 MB,
// depending on how the file was written, but never reaches past the end of a mapping. So the
// package's mapping is split around whatever the plan does not read in full.
class PeakMemory {
 public:
  // To be made between the load and the first run.
  PeakMemory(const Package& package, const std::vector<const Plan*>& plans);

  // 0 if /proc does not tell. getrusage would include the parent's peak.
  int64_t Bytes() const;

 private:
  int64_t load_peak_ = 0;
  int64_t mapped_ = 0;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TOOLS_PEAK_MEMORY_H_
