#include "lower/body.hpp"

#include <algorithm>
#include <map>

namespace warpfuse {

void Affine::add(const Affine& other, std::int64_t scale) {
  if (scale == 0) return;
  offset += other.offset * scale;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    strides[axis] += other.strides[axis] * scale;
  }
  for (const Term& term : other.terms) terms.push_back({term.value, term.stride * scale});
}

const Access* Value::access() const {
  if (const auto* load = as<value::Load>()) return &load->access;
  if (const auto* store = as<value::Store>()) return &store->access;
  return nullptr;
}

const Affine* Value::index() const {
  if (const auto* position = as<value::Position>()) return &position->index;
  if (const auto* state = as<value::State>()) return &state->index;
  return access() != nullptr ? &access()->index : nullptr;
}

Affine* Value::index() { return const_cast<Affine*>(std::as_const(*this).index()); }

std::int64_t Body::points(AxisSet set) const {
  std::int64_t count = 1;
  for (int axis = 0; axis < rank(); ++axis) count *= (set >> axis & 1) != 0 ? axes[axis].length : 1;
  return count;
}

bool Body::moves_packs(ValueId id) const {
  const Access* access = values[id].access();
  if (access == nullptr || !varies(id)) return false;
  if (std::ranges::any_of(access->index.terms, [&](auto term) { return varies(term.value); })) {
    return false;
  }
  const auto* store = values[id].as<value::Store>();
  return store == nullptr || (store->update == Update::set && access->index.strides[inner] != 0 &&
                              (access->guard == no_value || !varies(access->guard)));
}

std::vector<ValueId> Body::results_of(int pass) const {
  return select([&](ValueId id) {
    if (const auto* reduced = values[id].as<value::Reduced>()) {
      return values[id].pass == pass + 1 && reduced->peak_of == no_value;
    }
    return values[id].is<value::Store, value::Advance>() && !per_row(id) && pass == passes - 1;
  });
}

std::vector<ValueId> Body::operands_of(const std::vector<ValueId>& ids) const {
  std::vector<ValueId> operands;
  for (const ValueId id : ids) {
    operands.insert(operands.end(), values[id].operands.begin(), values[id].operands.end());
  }
  return operands;
}

std::int64_t Body::bytes() const {
  std::map<std::pair<Address, std::optional<std::int64_t>>, std::int64_t> moved;
  for (const Window& window : windows) {
    moved[{window.array, std::nullopt}] += element_count(window.lengths) * itemsize(window.dtype);
  }
  for (const ValueId id : all<value::Load, value::Store>()) {
    const Access& access = *values[id].access();
    const bool stores = values[id].is<value::Store>();  // the slabs of a stack share one array
    std::int64_t& bytes =
        moved[{access.array, stores ? std::optional(access.index.offset) : std::nullopt}];
    const int size = itemsize(access.dtype);
    bytes = std::min(bytes + points(values[id].axes) * size, access.size * size);
  }
  std::int64_t total = 0;
  for (const auto& [array, bytes] : moved) total += bytes;
  return total;
}

std::int64_t Body::flops() const {
  std::int64_t total = 0;
  for (const Value& value : values) {
    if (value.operands.empty() || !is_float(values[value.operands[0]].dtype)) continue;
    if (value.is<value::Reduced>()) total += points(all_axes());
    const auto* apply = value.as<value::Apply>();
    if (apply != nullptr && apply->op != Op::convert) total += points(value.axes);
  }
  return total;
}

}  // namespace warpfuse
