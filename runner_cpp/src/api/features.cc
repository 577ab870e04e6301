// The minimal build has minimal/left_out.cc in the place of this file.
#include "tvm_runner.h"

uint32_t tvmr_features() {
  return TVMR_FEATURE_OPENCL | TVMR_FEATURE_NPZ | TVMR_FEATURE_SEALING | TVMR_FEATURE_GENERATION;
}
