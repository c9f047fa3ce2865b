#include "lower/packing.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "support.hpp"

namespace warpfuse {
namespace {

/// Elements and unrolling multiply the code. Past this many instructions they only slow the
/// compiler.
constexpr int max_unrolled_work = 512;

/// For all that a thread has loaded and not yet used, the arrays that it finds in L1 too.
constexpr int max_held_bytes = 200;

/// Divides an index at the start of every row of packs.
std::int64_t pack_spacing(const Body& body, const Affine& index) {
  std::int64_t common = index.offset;
  for (int axis = 0; axis < body.rank(); ++axis) {
    if (axis != body.inner) common = std::gcd(common, index.strides[axis]);
  }
  for (const Affine::Term& term : index.terms) common = std::gcd(common, term.stride);
  return common;
}

}  // namespace

Shape Packing::steps(const Body& body) const {
  Shape steps;
  for (const Body::Axis& axis : body.axes) steps.push_back(axis.length);
  steps[body.inner] = ceil_div(steps[body.inner] + (shifted ? pack_size - 1 : 0), pack_size);
  return steps;
}

bool Packing::aligns(const Body& body, const Access& access) const {
  if (shifted) {
    const Access& main = *body.values[body.main].access();
    return access.index == main.index && bytes(access) == bytes(main) &&
           (access.array == main.array ||
            std::min(access.alignment, main.alignment) == vector_bytes);
  }
  return alignment(body, access) == std::min(bytes(access), vector_bytes);
}

int Packing::alignment(const Body& body, const Access& access) const {
  const int most = std::gcd(std::min(bytes(access), vector_bytes), access.alignment);
  return static_cast<int>(
      std::gcd(pack_spacing(body, access.index) * itemsize(access.dtype), most));
}

std::optional<int> Packing::every_other_shift(const Body& body, const Access& access) const {
  const Affine& index = access.index;
  if (ragged || pack_size == 1 || index.strides[body.inner] != 2 || !index.terms.empty() ||
      !body.results.empty()) {
    return {};
  }
  std::int64_t last = index.offset + 1;
  for (int axis = 0; axis < body.rank(); ++axis)
    last += std::max<std::int64_t>(index.strides[axis], 0) * (body.axes[axis].length - 1);
  for (const int shift : {0, 1, -1, 2}) {
    Access vectors = access;
    vectors.index.offset -= shift;
    if (last - shift <= std::min(access.last, access.size - 1) &&
        Packing{.pack_size = 2 * pack_size}.aligns(body, vectors))
      return shift;
  }
  return {};
}

ValueId Packing::partner(const Body& body, ValueId store) const {
  const Access& own = *body.values[store].access();
  if (!pairs || !body.moves_packs(store) || own.index.strides[body.inner] != 2) return no_value;
  for (const ValueId id : body.all<value::Store>()) {
    Access other = *body.values[id].access();
    other.index.offset += id < store ? 1 : -1;
    if (id != store && other == own) return id;
  }
  return no_value;
}

bool Packing::counts_elements(const Body& body, const Affine& index) const {
  return !ragged && index.terms.empty() && index.strides[body.inner] == 1 &&
         pack_spacing(body, index) % pack_size == 0;
}

int work_of(const Body& body, ValueId id) {
  const auto* apply = body.values[id].as<value::Apply>();
  if (apply == nullptr || body.per_row(id)) return 0;
  return std::max(apply->fast ? info(apply->op).fast_cost : info(apply->op).cost, 1);
}

int work_per_point(const Body& body) {
  int work = 1;
  for (const ValueId id : body.all<value::Apply>()) work += work_of(body, id);
  return work;
}

int vector_size(const Body& body) {
  int widest = itemsize(body.values[body.main].access()->dtype);
  for (const ValueId id : body.all<value::Load, value::Store>()) {
    if (std::ranges::count(body.column_sums, id) > 0) continue;
    if (body.moves_packs(id) && body.streams(id)) {
      widest = std::max(widest, itemsize(body.values[id].access()->dtype));
    }
    // Neighbouring threads should then have neighbouring elements.
    const bool scatters = body.values[id].is<value::Store>() && !body.moves_packs(id);
    if (scatters && !body.per_row(id)) return 1;
  }
  return std::min(vector_bytes / widest,
                  power_of_two_within(2 * max_unrolled_work / work_per_point(body)));
}

DType index_type(const Body& body) {
  // Loops overshoot their ends by up to a grid's worth of packs.
  constexpr double limit = 0x1p31 - 0x1p24;
  const auto magnitude = [](std::int64_t number) { return std::abs(static_cast<double>(number)); };
  for (const Value& value : body.values) {
    const Affine* index = value.index();
    if (index == nullptr) continue;
    double reach = value.is<value::Position>() ? magnitude(index->offset) : 0;
    for (int axis = 0; axis < body.rank(); ++axis) {
      reach += magnitude(index->strides[axis]) * magnitude(body.axes[axis].length);
    }
    for (const auto [term, stride] : index->terms) {
      const Interval range = body.values[term].range;
      reach += magnitude(stride) * std::max({magnitude(range.low), magnitude(range.high), 1.0});
    }
    if (reach > limit) return int64;
  }
  const bool numbers_points = body.results.empty();  // attention never does
  return numbers_points && magnitude(body.points(body.all_axes())) > limit ? int64 : int32;
}

Packing choose_packing(const Body& body, int max_size) {
  Packing packing{.pack_size = std::min(vector_size(body), max_size), .index = index_type(body)};
  const std::int64_t length = body.axes[body.inner].length;
  // Rows that are reduced side by side must keep their elements from one point to the next.
  const bool across_rows = body.inner < body.kept_rank && body.kept_rank < body.rank();
  const Access& main = *body.values[body.main].access();
  const bool can_shift = !across_rows && main.index.strides[body.inner] == 1 &&
                         main.index.terms.empty() && !main.misaligned();
  packing.ragged = length % packing.pack_size != 0 || (can_shift && !packing.aligns(body, main));
  packing.shifted = packing.ragged && can_shift;
  if (!packing.ragged || length >= 64 * packing.pack_size) return packing;
  // In a short ragged row, many packs would be partial. Smaller ones may all be whole.
  Packing whole{.pack_size = std::gcd(packing.pack_size, static_cast<int>(length)),
                .index = packing.index};
  while (whole.pack_size > 1 && !whole.aligns(body, main)) whole.pack_size /= 2;
  return length < 4 * packing.pack_size || 2 * whole.pack_size >= packing.pack_size ? whole
                                                                                    : packing;
}

int choose_unroll(const Body& body, const Packing& packing, int bytes_in_flight) {
  // A point lies in only one piece of a `concat`, but each piece takes registers.
  int always = 0, guarded = 0, widest = 0, held = 1;
  for (const ValueId id : body.all<value::Load>()) {
    const Access& access = *body.values[id].access();
    if (body.varies(id) && !body.per_row(id)) held += packing.bytes(access);
    if (!body.streams(id)) continue;
    (access.guard == no_value ? always : guarded) += packing.bytes(access);
    if (access.guard != no_value) widest = std::max(widest, packing.bytes(access));
  }
  const int loaded = always + std::max(widest, guarded / 2);
  return power_of_two_within(std::min(
      {bytes_in_flight / std::max(loaded, 1), max_held_bytes / held, packing.pack_size == 1 ? 8 : 4,
       max_unrolled_work / (work_per_point(body) * packing.pack_size)}));
}

}  // namespace warpfuse
