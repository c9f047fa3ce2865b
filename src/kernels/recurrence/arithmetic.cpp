#include "kernels/recurrence/arithmetic.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "support.hpp"

namespace warpfuse {
namespace {

constexpr int single_bits = std::numeric_limits<float>::digits;

/// At most so many of a value's bits are significant.
int significant_bits(const Body& body, ValueId id, int depth = 2) {
  const Value& value = body.values[id];
  const DType dtype = value.is<value::Load>()    ? value.access()->dtype
                      : value.is<value::Round>() ? value.as<value::Round>()->to
                                                 : value.dtype;
  if (is_narrow_float(dtype)) return 1 - std::ilogb(finfo(dtype).eps);
  if (depth == 0 || !applies(value, Op::multiply)) return single_bits;
  return significant_bits(body, value.operands[0], depth - 1) +
         significant_bits(body, value.operands[1], depth - 1);
}

/// A product that has nothing to round joins the sum that reads it.
void contract_exact_products(Body& body) {
  for (Value& sum : body.values) {
    for (int i = 0; i < 2 && applies(sum, Op::add); ++i) {
      const Value& term = body.values[sum.operands[i]];
      if (!applies(term, Op::multiply) || term.axes != sum.axes ||
          significant_bits(body, sum.operands[i]) > single_bits) {
        continue;
      }
      sum.kind = value::Apply{Op::multiply_add};
      sum.operands = {term.operands[0], term.operands[1], sum.operands[1 - i]};
    }
  }
}

/// The exponentials that need no state, and that are only multiplied by what does.
std::vector<ValueId> decays(const Body& body) {
  const std::vector<bool> stateful = needs_state(body);
  std::vector<bool> has_other_use(body.values.size());
  for (const Value& value : body.values) {
    const bool multiplies = applies(value, Op::multiply) || applies(value, Op::multiply_add);
    for (std::size_t i = 0; i < value.operands.size(); ++i) {
      if (!multiplies || i > 1 || !stateful[value.operands[1 - i]])
        has_other_use[value.operands[i]] = true;
    }
  }
  return body.select([&](ValueId id) {
    return applies(body.values[id], Op::exp) && !stateful[id] && !has_other_use[id] &&
           !body.per_row(id);
  });
}

}  // namespace

bool applies(const Value& value, Op op) {
  return value.is<value::Apply>() && value.as<value::Apply>()->op == op && value.dtype == float32;
}

std::vector<bool> needs_state(const Body& body) {
  std::vector<bool> found;
  found.reserve(body.values.size());
  for (const Value& value : body.values) {
    found.push_back(value.is<value::State>() ||
                    std::ranges::any_of(value.operands, [&](ValueId id) { return found[id]; }));
  }
  return found;
}

void shorten_arithmetic(Body& body) {
  std::vector<ValueId> records = body.all<value::Store>();
  std::erase_if(records, [&](ValueId id) { return body.per_row(id); });
  const auto is_narrow = [&](ValueId id) {
    return is_narrow_float(body.values[id].access()->dtype);
  };
  if (records.empty() || !std::ranges::all_of(records, is_narrow)) return;

  contract_exact_products(body);
  std::vector<int> uses(body.values.size());
  for (const Value& value : body.values) {
    for (const ValueId operand : value.operands) ++uses[operand];
  }
  for (const ValueId id : decays(body)) {
    Value& decay = body.values[id];
    decay.kind = value::Apply{.op = Op::exp, .fast = true, .decay = true};
    const ValueId product = decay.operands[0];
    Value& exponent = body.values[product];
    if (!applies(exponent, Op::multiply) || uses[product] > 1) continue;
    const auto is_fixed = [&](ValueId factor) { return body.per_row(factor); };
    const auto rate = std::ranges::find_if(exponent.operands, is_fixed);
    if (rate == exponent.operands.end()) continue;
    decay.operands.push_back(exponent.operands[rate == exponent.operands.begin() ? 1 : 0]);
    exponent = {value::Apply{.op = Op::multiply, .decay = true},
                float32,
                {*rate},
                {},
                body.values[*rate].axes};
  }
}

}  // namespace warpfuse
