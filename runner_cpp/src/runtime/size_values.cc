#include "runtime/size_values.h"

#include <algorithm>

#include "base/text.h"

namespace tvmdeploy {
namespace {

using Term = SizeTable::Term;

int64_t Apply(Term::Operator op, int64_t left, int64_t right) {
  int64_t result = 0;
  bool overflows = false;
  if (op == Term::kAdd) {
    overflows = __builtin_add_overflow(left, right, &result);
  } else if (op == Term::kSubtract) {
    overflows = __builtin_sub_overflow(left, right, &result);
  } else if (op == Term::kMultiply || (op == Term::kDivide && right == -1)) {
    overflows = __builtin_mul_overflow(left, right, &result);
  } else if (op == Term::kMax) {
    result = std::max(left, right);
  } else if (right != 0) {
    result = left / right - (left % right != 0 && (left < 0) != (right < 0));
  }
  if (overflows) throw SizeOverflow();
  return result;
}

}  // namespace

SizeValues::SizeValues(const SizeTable& table)
    : table_(table), values_(table.terms.size()), stack_(table.terms.size()) {}

void SizeValues::BeginRun() {
  unset_ = ~SymbolMask{0};
  for (size_t symbol = 0; symbol < table_.symbols.size(); ++symbol) values_[symbol].time = 0;
}

void SizeValues::Set(uint32_t symbol, int64_t value) {
  if (values_[symbol].number != value) changed_at_[symbol % 64] = ++now_;
  values_[symbol] = {value, now_};
  unset_ &= ~table_.terms[symbol].mask;
}

std::optional<int64_t> SizeValues::Find(uint32_t symbol) const {
  if (values_[symbol].time == 0) return std::nullopt;
  return values_[symbol].number;
}

bool SizeValues::IsKnown(Size size) const {
  if (size.is_number()) return true;
  const Term& term = table_.terms[size.term];
  if (term.op != Term::kSymbol) return IsCurrent(term.mask, values_[size.term].time);
  if (values_[size.term].time != 0) return true;
  Malformed("the symbol ", Quote(table_.symbols[size.term].name), " is read before it is set");
}

int64_t SizeValues::Evaluate(uint32_t wanted) {
  const auto known = [&](Size size) {
    return size.is_number() ? size.number : values_[size.term].number;
  };
  size_t depth = 0;
  if (!IsKnown({0, wanted})) stack_[depth++] = wanted;
  while (depth != 0) {
    const Term& term = table_.terms[stack_[depth - 1]];
    if (!IsKnown(term.left)) {
      stack_[depth++] = term.left.term;
    } else if (!IsKnown(term.right)) {
      stack_[depth++] = term.right.term;
    } else {
      const int64_t value = Apply(term.op, known(term.left), known(term.right));
      values_[stack_[--depth]] = {value, now_};
    }
  }
  return values_[wanted].number;
}

}  // namespace tvmdeploy
