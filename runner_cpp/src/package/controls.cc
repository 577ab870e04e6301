#include "package/controls.h"

#include "base/text.h"

namespace tvmdeploy {

bool IsControl(std::string_view function) {
  constexpr char kNames[][9] = {"__size", "__random", "__check", "__branch", "__loop"};
  for (const char* name : kNames) {
    if (function == name) return true;
  }
  return false;
}

void ReadControl(std::string_view function, const Json& settings, const SizeReader& sizes,
                 Plan::Control& control) {
  using Kind = Plan::Control::Kind;
  if (const Json* sources = settings.Find("sources")) control.info.sources = sources->AsStrings();
  if (function == "__check") {
    const std::string_view relation = settings["relation"].AsString();
    if (relation != "==" && relation != "<=") {
      Malformed("the relation ", Quote(relation), " is unknown");
    }
    control.kind = relation == "==" ? Kind::kCheckEqual : Kind::kCheckAtMost;
    control.left = sizes.Read(settings["left"]);
    control.right = sizes.Read(settings["right"]);
    control.message = settings["message"].AsString();
    return;
  }
  control.symbol = sizes.ReadSymbol(settings["symbol"]);
  if (function == "__random") {
    control.kind = Kind::kRandom;
  } else if (const Json* value = settings.Find("value")) {
    control.kind = Kind::kAssign;
    control.left = sizes.Read(*value);
  } else {
    control.kind = Kind::kRead;
  }
}

}  // namespace tvmdeploy
