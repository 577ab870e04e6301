#ifndef TVMDEPLOY_RUNTIME_SIZE_VALUES_H_
#define TVMDEPLOY_RUNTIME_SIZE_VALUES_H_

#include <optional>
#include <vector>

#include "package/sizes.h"

namespace tvmdeploy {

// What SizeValues throws when a formula does not fit an int64.
struct SizeOverflow {};

// A session's values of the symbols. A formula is evaluated when it is asked for, and again only
// after one of its symbols has changed.
class SizeValues {
 public:
  // Orders the changes. No value dates from time 0.
  using Time = uint64_t;

  explicit SizeValues(const SizeTable& table);

  // Unsets every symbol. Setting one to the value that it had is no change.
  void BeginRun();
  void Set(uint32_t symbol, int64_t value);
  std::optional<int64_t> Find(uint32_t symbol) const;

  // Throws SizeOverflow, or FormatError for a symbol that is not set.
  int64_t Get(Size size) { return size.is_number() ? size.number : Evaluate(size.term); }

  Time now() const { return now_; }
  // Whether what was computed from these symbols at `time` still holds.
  bool IsCurrent(SymbolMask mask, Time time) const {
    if (time == 0 || (mask & unset_) != 0) return false;
    for (; time != now_ && mask != 0; mask &= mask - 1) {
      if (changed_at_[__builtin_ctzll(mask)] > time) return false;
    }
    return true;
  }

 private:
  struct Value {
    int64_t number = 0;
    Time time = 0;  // For a symbol, 0 while it is not set.
  };

  int64_t Evaluate(uint32_t term);
  bool IsKnown(Size size) const;

  const SizeTable& table_;
  std::vector<Value> values_;  // By term.
  std::vector<size_t> stack_;  // Formulas may nest too deeply for recursion.
  Time now_ = 1;
  Time changed_at_[64] = {};
  SymbolMask unset_ = ~SymbolMask{0};
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_SIZE_VALUES_H_
