// Writes JSON.
#ifndef TVMDEPLOY_TOOLS_JSON_TEXT_H_
#define TVMDEPLOY_TOOLS_JSON_TEXT_H_

#include <string>
#include <string_view>
#include <vector>

#include "base/text.h"

namespace tvmdeploy {

using JsonMember = std::pair<std::string_view, std::string>;

// `text` is valid UTF-8, because the parser of mod.json checked it or Printable made it so.
std::string JsonString(std::string_view text);
std::string JsonMs(double milliseconds);
std::string JsonObject(const std::vector<JsonMember>& members);

template <class Items, class ToJson>
std::string JsonList(const Items& items, ToJson to_json) {
  return "[" + Join(items, to_json) + "]";
}

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TOOLS_JSON_TEXT_H_
