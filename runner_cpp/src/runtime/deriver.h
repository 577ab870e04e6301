#ifndef TVMDEPLOY_RUNTIME_DERIVER_H_
#define TVMDEPLOY_RUNTIME_DERIVER_H_

#include "base/memory.h"
#include "runtime/program.h"

namespace tvmdeploy {

// Runs the steps that compute a plan's derived weights from the stored ones.
class Deriver {
 public:
  Deriver(const Program& program, const Library& library, ThreadPool& pool);

  // `target` is as long as the weight. Throws FormatError, or Error if memory runs out.
  void Fill(const Plan::Named& weight, ByteSpan target);

 private:
  void Run(const Plan::Derivation& step, ByteSpan target);

  const Program& program_;
  const Library& library_;
  ThreadPool& pool_;
  Buffer scratch_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_DERIVER_H_
