#include "package/signature.h"

#include "base/text.h"

namespace tvmdeploy {
namespace {

void ReadAxes(const std::vector<Size>& dims, const SizeTable& table, TensorInfo& info) {
  const Shape& bounds = info.type.shape;
  if (dims.size() != bounds.size() || dims.size() > kMaxRank) {
    Malformed("the dims of ", Quote(info.name), " do not match its shape");
  }
  std::vector<Dimension> axes(dims.size());
  bool is_open = false;
  for (size_t i = 0; i < dims.size(); ++i) {
    Dimension& axis = axes[i];
    if (dims[i].is_number()) {
      axis.min = axis.max = axis.typical = dims[i].number;
    } else if (dims[i].term < table.symbols.size()) {
      axis = table.symbols[dims[i].term];
      axis.min = std::max<int64_t>(axis.min, 0);
    }
    if (bounds[i] < -1 || (dims[i].is_number() && (axis.min < 0 || bounds[i] != axis.min))) {
      Malformed("the dims of ", Quote(info.name), " do not match its shape");
    }
    if (bounds[i] >= 0) axis.max = std::min(axis.max, bounds[i]);
    is_open |= !dims[i].is_number();
  }
  if (is_open) info.axes = std::move(axes);
}

}  // namespace

DType ReadDType(const Json& name) {
  const std::optional<DType> dtype = DType::FromName(name.AsString());
  if (!dtype) Malformed("the dtype ", Quote(name.AsString()), " is unknown");
  return *dtype;
}

std::vector<TensorInfo> ReadInterface(const Json& list, const SizeReader& sizes,
                                      const SizeTable& table) {
  std::vector<TensorInfo> infos(list.AsArray().size());
  std::map<std::string_view, size_t> seen;
  for (size_t index = 0; index < infos.size(); ++index) {
    const Json& entry = list.children()[index];
    const std::string_view name = entry["name"].AsString();
    if (seen[name]++ != 0) Malformed("the name ", Quote(name), " is listed twice");
    TensorInfo& info = infos[index];
    info.name = name;
    info.type.dtype = ReadDType(entry["dtype"]);
    for (const Json& extent : entry["shape"].AsArray()) {
      info.type.shape.push_back(extent.AsInteger());
    }
    if (const Json* dims = entry.Find("dims")) ReadAxes(sizes.ReadAll(*dims), table, info);
    if (!info.is_open() && !info.type.IsValid()) {
      Malformed("the shape ", Quote(ShapeText(info.type.shape)), " is out of range");
    }
  }
  return infos;
}

}  // namespace tvmdeploy
