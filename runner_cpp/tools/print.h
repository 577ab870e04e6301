// rtvm's text on stdout. Scripts written for TVM's rtvm parse these labels, so they are fixed.
#ifndef TVMDEPLOY_TOOLS_PRINT_H_
#define TVMDEPLOY_TOOLS_PRINT_H_

#include <string>

#include "report.h"
#include "tvmdeploy/session.h"

namespace tvmdeploy {

void PrintMeta(const std::string& model, const Session& session);
void PrintProfile(const std::string& model, const Report& report);
void PrintSingleRun(const Report& report);
void PrintKernelTable(std::vector<KernelTime> kernels);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TOOLS_PRINT_H_
