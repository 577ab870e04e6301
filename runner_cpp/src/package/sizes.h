// The symbols and formulas of a method. docs/formats.md specifies them, under "Open sizes".
#ifndef TVMDEPLOY_PACKAGE_SIZES_H_
#define TVMDEPLOY_PACKAGE_SIZES_H_

#include <map>
#include <string_view>
#include <vector>

#include "package/json.h"
#include "tvmdeploy/tensor.h"

namespace tvmdeploy {

// A number, or a term of a SizeTable.
struct Size {
  static constexpr uint32_t kNumber = UINT32_MAX;

  bool is_number() const { return term == kNumber; }
  bool operator==(Size other) const { return number == other.number && term == other.term; }

  int64_t number = 0;
  uint32_t term = kNumber;
};

// Has bit `i % 64` for each symbol `i` of a set. Two symbols that share a bit only cost time.
using SymbolMask = uint64_t;

struct SizeTable {
  struct Term {
    enum Operator : uint8_t { kAdd, kSubtract, kMultiply, kDivide, kMax, kSymbol };
    Operator op = kSymbol;
    Size left, right;  // Numbers, or earlier terms.
    SymbolMask mask = 0;
  };

  SymbolMask MaskOf(Size size) const { return size.is_number() ? 0 : terms[size.term].mask; }

  std::vector<Dimension> symbols;
  std::vector<Term> terms;  // One for each symbol, then the formulas.
};

// Throws FormatError.
class SizeReader {
 public:
  // Fills `table` from an entry of metadata.methods. Without one, every size must be a number.
  SizeReader(const Json* method, SizeTable& table);

  bool has_symbols() const { return has_symbols_; }
  Size Read(const Json& size) const;
  std::vector<Size> ReadAll(const Json& sizes) const;
  uint32_t ReadSymbol(const Json& name) const;

 private:
  const SizeTable& table_;
  const bool has_symbols_;
  size_t formula_count_ = 0;  // Those read so far.
  std::map<std::string_view, size_t> positions_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_SIZES_H_
