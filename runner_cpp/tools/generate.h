#ifndef TVMDEPLOY_TOOLS_GENERATE_H_
#define TVMDEPLOY_TOOLS_GENERATE_H_

#include "options.h"

namespace tvmdeploy {

// `rtvm --generate`: loads the package, and serves requests until standard input ends.
void ServeGeneration(const Options& options);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TOOLS_GENERATE_H_
