#ifndef TVMDEPLOY_PACKAGE_CONTROLS_H_
#define TVMDEPLOY_PACKAGE_CONTROLS_H_

#include "package/plan.h"

namespace tvmdeploy {

// Whether a `func_name` is that of a control step.
bool IsControl(std::string_view function);

// Decodes the `control` of a __size, __random or __check step into `control`, all but its tensor.
// Throws FormatError.
void ReadControl(std::string_view function, const Json& settings, const SizeReader& sizes,
                 Plan::Control& control);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_CONTROLS_H_
