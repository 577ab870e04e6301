#include "json_text.h"

#include <cstdio>

namespace tvmdeploy {

std::string JsonString(std::string_view text) {
  std::string json = "\"";
  for (char c : text) {
    if (c == '"' || c == '\\' || static_cast<uint8_t>(c) < 0x20) {
      char escape[7];
      std::snprintf(escape, sizeof(escape), "\\u%04x", static_cast<uint8_t>(c));
      json += escape;
    } else {
      json += c;
    }
  }
  return json + "\"";
}

std::string JsonMs(double milliseconds) {
  char text[32];
  std::snprintf(text, sizeof(text), "%.6f", milliseconds);
  return text;
}

std::string JsonObject(const std::vector<JsonMember>& members) {
  const auto to_json = [](const JsonMember& member) {
    return Concat(JsonString(member.first), ": ", member.second);
  };
  return "{" + Join(members, to_json) + "}";
}

}  // namespace tvmdeploy
