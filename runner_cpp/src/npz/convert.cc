#include "npz/convert.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>

#include "base/byte_reader.h"
#include "base/text.h"

namespace tvmdeploy {
namespace {

// The layout of a 16-bit float, after its sign bit.
struct SmallFloat {
  int fraction_bits;
  int bias;

  constexpr uint32_t infinity() const { return (2 * bias + 1) << fraction_bits; }
};

constexpr SmallFloat SmallFloatOf(DType::Kind kind) {
  return kind == DType::kBFloat ? SmallFloat{7, 127} : SmallFloat{10, 15};
}

double Decode(SmallFloat format, uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  double value = magnitude == format.infinity() ? HUGE_VAL : std::nan("");
  if (magnitude < format.infinity()) {
    // Subnormals share the smallest exponent, without the implicit one.
    const int exponent = std::max(static_cast<int>(magnitude >> format.fraction_bits), 1);
    const uint32_t significand = magnitude - ((exponent - 1) << format.fraction_bits);
    value = std::ldexp(significand, exponent - format.bias - format.fraction_bits);
  }
  return bits & 0x8000 ? -value : value;
}

// Rounds to nearest even, in one step: going through float would round twice.
uint16_t Encode(SmallFloat format, double value) {
  uint32_t magnitude = format.infinity();
  if (std::isnan(value)) {
    magnitude |= 1u << (format.fraction_bits - 1);
  } else if (std::isfinite(value)) {
    const int exponent = value == 0 ? 1 : std::max(std::ilogb(value) + format.bias, 1);
    const double significand =
        std::nearbyint(std::ldexp(std::fabs(value), format.fraction_bits + format.bias - exponent));
    // A significand that rounded up to a power of two carries into the exponent.
    const uint32_t bits =
        ((exponent - 1) << format.fraction_bits) + static_cast<uint32_t>(significand);
    magnitude = std::min(magnitude, bits);
  }
  return static_cast<uint16_t>(magnitude | (std::signbit(value) ? 0x8000 : 0));
}

// One element. Integers are kept exactly as well, because a double cannot hold them all.
struct Number {
  double real;
  bool is_integer = false;
  uint64_t integer_bits = 0;  // Two's complement if `real` is negative.
};

template <class Integer>
Number FromInteger(Integer value) {
  return {static_cast<double>(value), true, static_cast<uint64_t>(value)};
}

[[noreturn]] void Refuse(const Number& number, DType target) {
  char real[32];
  std::snprintf(real, sizeof(real), "%.17g", number.real);
  const std::string value = !number.is_integer ? real
                            : number.real < 0  ? Concat(static_cast<int64_t>(number.integer_bits))
                                               : Concat(number.integer_bits);
  Malformed("it holds ", value, ", which ", target.name(), " cannot");
}

double LoadReal(const uint8_t* element, DType::Kind kind, size_t bytes) {
  if (bytes == 4) return LoadUnaligned<float>(element);
  if (bytes == 8) return LoadUnaligned<double>(element);
  if (bytes == 2) return Decode(SmallFloatOf(kind), LoadUnaligned<uint16_t>(element));
  const auto wide = LoadUnaligned<long double>(element);
  if (std::isfinite(wide) && std::fabs(wide) > std::numeric_limits<double>::max()) {
    Malformed("it holds a value that float64 cannot");
  }
  return static_cast<double>(wide);
}

Number Load(const uint8_t* element, DType dtype, bool is_big_endian) {
  const size_t part = dtype.kind == DType::kComplex ? dtype.bytes / 2 : dtype.bytes;
  uint8_t swapped[2 * sizeof(long double)];
  if (is_big_endian) {
    for (size_t start = 0; start < dtype.bytes; start += part) {
      std::reverse_copy(element + start, element + start + part, swapped + start);
    }
    element = swapped;
  }
  if (dtype.kind == DType::kBool) return FromInteger(*element != 0);
  if (dtype.kind == DType::kInt || dtype.kind == DType::kUInt) {
    uint64_t bits = 0;
    for (size_t i = 0; i < part; ++i) bits |= uint64_t{element[i]} << (8 * i);
    if (dtype.kind == DType::kUInt) return FromInteger(bits);
    const uint64_t sign = uint64_t{1} << (8 * part - 1);
    return FromInteger(static_cast<int64_t>((bits ^ sign) - sign));
  }
  if (dtype.kind == DType::kComplex && LoadReal(element + part, dtype.kind, part) != 0) {
    Malformed("it holds a complex number with an imaginary part");
  }
  return {LoadReal(element, dtype.kind, part)};
}

void StoreReal(const Number& number, DType target, uint8_t* element) {
  bool is_infinite = false;
  if (target.bytes == 8) {
    std::memcpy(element, &number.real, 8);
  } else if (target.bytes == 4) {
    const auto value = static_cast<float>(number.real);
    is_infinite = std::isinf(value);
    std::memcpy(element, &value, 4);
  } else {
    const SmallFloat format = SmallFloatOf(target.kind);
    const uint16_t bits = Encode(format, number.real);
    is_infinite = (bits & 0x7fffu) == format.infinity();
    std::memcpy(element, &bits, 2);
  }
  if (is_infinite && !std::isinf(number.real)) Refuse(number, target);
}

void StoreInteger(const Number& number, DType target, uint8_t* element) {
  const double real = number.real;
  uint64_t bits = number.integer_bits;
  if (!number.is_integer) {
    if (!(real >= -0x1p63 && real < 0x1p64) || real != std::trunc(real)) Refuse(number, target);
    bits =
        real < 0 ? static_cast<uint64_t>(static_cast<int64_t>(real)) : static_cast<uint64_t>(real);
  }
  const bool is_signed = target.kind == DType::kInt;
  const int value_bits = target.kind == DType::kBool ? 1 : 8 * target.bytes - is_signed;
  const uint64_t largest = ~uint64_t{0} >> (64 - value_bits);
  const bool fits = real < 0 ? is_signed && ~bits <= largest : bits <= largest;
  if (!fits) Refuse(number, target);
  for (size_t i = 0; i < target.bytes; ++i) element[i] = static_cast<uint8_t>(bits >> (8 * i));
}

// Visits the elements of a column-major array in row-major order.
class FortranCursor {
 public:
  explicit FortranCursor(const Shape& shape) {
    size_t stride = 1;
    for (int64_t extent : shape) {
      axes_.push_back({static_cast<size_t>(extent), stride, 0});
      stride *= static_cast<size_t>(extent);
    }
  }

  size_t Next() {
    const size_t visited = position_;
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
      position_ += axis->stride;
      if (++axis->index < axis->extent) break;
      position_ -= axis->stride * axis->extent;
      axis->index = 0;
    }
    return visited;
  }

 private:
  struct Axis {
    size_t extent;
    size_t stride;
    size_t index;
  };

  std::vector<Axis> axes_;
  size_t position_ = 0;
};

}  // namespace

void ConvertArray(const NpyHeader& header, const uint8_t* source, DType target,
                  uint8_t* destination) {
  const DType dtype = header.type.dtype;
  const size_t count = header.type.element_count();
  if (count == 0) return;
  // Bools are never copied as they are: numpy takes any byte but 0 as true, and kernels only 1.
  if (dtype == target && dtype.kind != DType::kBool && !header.is_big_endian &&
      !header.is_fortran_order) {
    std::memcpy(destination, source, count * dtype.bytes);
    return;
  }
  const bool to_real = target.kind == DType::kFloat || target.kind == DType::kBFloat;
  FortranCursor cursor(header.type.shape);
  for (size_t i = 0; i < count; ++i, destination += target.bytes) {
    const size_t position = header.is_fortran_order ? cursor.Next() : i;
    const Number number = Load(source + position * dtype.bytes, dtype, header.is_big_endian);
    to_real ? StoreReal(number, target, destination) : StoreInteger(number, target, destination);
  }
}

}  // namespace tvmdeploy
