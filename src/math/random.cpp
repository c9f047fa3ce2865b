#include "warpfuse/random.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numbers>

#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse::random {

std::vector<Expr>& step_numbers() {
  static thread_local std::vector<Expr> numbers;
  return numbers;
}

Expr for_each_step(const Expr& seed) {
  // Without the salt, a seed of 0 would become the small seeds that other draws have.
  constexpr std::int64_t salt = 0x14057b7ef767814f;
  constexpr std::int64_t spread = 0x5851f42d4c957f2d;  // odd, so that no two seeds become one
  Expr mixed = converted(seed, int64);
  if (step_numbers().empty()) return mixed;
  const Nodes sources = topological_order({seed.node()});
  for (const Expr& number : step_numbers()) {
    if (std::ranges::count(sources, number.node()) == 0) mixed = (mixed + salt) * spread + number;
  }
  return mixed;
}

Expr draw() {
  static std::atomic<std::int64_t> draws = 0;
  return for_each_step(Expr(make_node(kind::Draw{draws++}, int64, {})));
}

namespace {

/// The 32-bit words of one Philox stream, dealt out to the elements of a shape.
class Words {
 public:
  Words(std::string_view operation, const Shape& shape, DType dtype,
        const std::optional<Expr>& seed, const std::optional<Expr>& counter) {
    check_shape(operation, shape);
    if (!is_float(dtype)) fail("{}: {} is not a float type", operation, name(dtype));
    const auto operand = [&](std::string_view what, const Expr& value) {
      require_integers(operation, what, value);
      require_broadcast(operation, value.shape(), shape);
      return converted(value, int64);
    };
    const Expr key = operand("the seed", seed ? *seed : draw());
    seed_ = broadcast((counter ? key : for_each_step(key)).node(), shape);
    counter_ = broadcast(operand("the counter", counter.value_or(0)).node(), shape);
    position_ = make_node(kind::Iota{}, int64, shape);
  }

  /// In [0, 1) and on the grid of `dtype`'s last binade below 1, so that rounding changes nothing.
  /// It is number `which` of the `count` that each element takes.
  Expr fraction(DType dtype, int which = 0, int count = 1) const {
    const int bits = 1 - std::ilogb(finfo(dtype).eps);
    const Expr integer = bits <= 32 ? converted(word(which, count) >> (32 - bits), int32)
                                    : word(2 * which, 2 * count) << (bits - 32) |
                                          word(2 * which + 1, 2 * count) >> (64 - bits);
    return fixed(converted(integer, dtype)) * std::ldexp(1.0, -bits);
  }

 private:
  Expr word(int which, int count) const {
    const Expr position = count == 1 ? Expr(position_) : Expr(position_) * count + which;
    return Expr(make_node(kind::Map{Op::random_bits}, int64, position_->shape,
                          {seed_, counter_, position.node()}));
  }

  NodePtr seed_, counter_, position_;
};

}  // namespace

Expr uniform(const Shape& shape, DType dtype, const std::optional<Expr>& seed,
             const std::optional<Expr>& counter) {
  return Words("random.uniform", shape, dtype, seed, counter).fraction(dtype);
}

Expr normal(const Shape& shape, DType dtype, const std::optional<Expr>& seed,
            const std::optional<Expr>& counter) {
  const Words words("random.normal", shape, dtype, seed, counter);
  // The Box-Muller transform.
  const Expr radius = sqrt(-2 * log(1 - words.fraction(compute_type(dtype), 0, 2)));
  const Expr angle = 2 * std::numbers::pi * words.fraction(compute_type(dtype), 1, 2);
  return converted(radius * cos(angle), dtype);
}

}  // namespace warpfuse::random
