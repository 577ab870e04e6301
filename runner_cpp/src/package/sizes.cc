#include "package/sizes.h"

#include "base/text.h"

namespace tvmdeploy {
namespace {

SizeTable::Term::Operator ReadOperator(std::string_view name) {
  constexpr char kNames[][4] = {"+", "-", "*", "//", "max"};
  for (uint8_t op = 0; op < std::size(kNames); ++op) {
    if (name == kNames[op]) return static_cast<SizeTable::Term::Operator>(op);
  }
  Malformed("the operator ", Quote(name), " is unknown");
}

}  // namespace

SizeReader::SizeReader(const Json* method, SizeTable& table)
    : table_(table), has_symbols_(method != nullptr) {
  if (method == nullptr) return;
  const Json* symbols = method->Find("symbols");
  const Json* formulas = method->Find("formulas");
  const size_t symbol_count = symbols != nullptr ? symbols->AsArray().size() : 0;
  const size_t formula_count = formulas != nullptr ? formulas->AsArray().size() : 0;
  table.symbols = std::vector<Dimension>(symbol_count);
  table.terms = std::vector<SizeTable::Term>(symbol_count + formula_count);
  for (size_t index = 0; index < symbol_count; ++index) {
    const Json& entry = symbols->children()[index];
    const std::string_view name = entry["name"].AsString();
    Dimension& symbol = table.symbols[index];
    symbol.name = name;
    symbol.typical = symbol.min = entry["min"].AsInteger();
    if (const Json* max = entry.Find("max")) symbol.max = max->AsInteger();
    if (const Json* typical = entry.Find("typical")) symbol.typical = typical->AsInteger();
    if (name.empty() || positions_[name] != 0 || !symbol.Allows(symbol.typical)) {
      Malformed("the symbol ", Quote(name), " is listed twice, or has a wrong name or range");
    }
    positions_[name] = index + 1;
    table.terms[index].mask = SymbolMask{1} << index % 64;
  }
  for (; formula_count_ < formula_count; ++formula_count_) {
    const Json::List parts = formulas->children()[formula_count_].AsArray(3);
    const Size left = Read(parts[1]), right = Read(parts[2]);
    table.terms[symbol_count + formula_count_] = {ReadOperator(parts[0].AsString()), left, right,
                                                  table.MaskOf(left) | table.MaskOf(right)};
  }
}

Size SizeReader::Read(const Json& size) const {
  if (size.IsInteger() || !has_symbols_) return {size.AsInteger()};
  if (size.IsString()) return {0, ReadSymbol(size)};
  const size_t formula = size.AsArray(1)[0].AsIndex(formula_count_, "formula");
  return {0, static_cast<uint32_t>(table_.symbols.size() + formula)};
}

std::vector<Size> SizeReader::ReadAll(const Json& sizes) const {
  std::vector<Size> all(sizes.AsArray().size());
  for (size_t i = 0; i < all.size(); ++i) all[i] = Read(sizes.children()[i]);
  return all;
}

uint32_t SizeReader::ReadSymbol(const Json& name) const {
  const auto found = positions_.find(name.AsString());
  if (found == positions_.end()) Malformed("the symbol ", Quote(name.AsString()), " is not listed");
  return static_cast<uint32_t>(found->second - 1);
}

}  // namespace tvmdeploy
