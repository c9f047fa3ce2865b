#include "graph/spread.hpp"

#include <algorithm>

namespace warpfuse {
namespace {

void append(Spread& spread, Band band) {
  if (band.length == 1) return;
  if (!spread.empty() && spread.back().repeats == band.repeats) {
    spread.back().length *= band.length;
  } else {
    spread.push_back(band);
  }
}

}  // namespace

Spread spread_of(const std::vector<Band>& bands) {
  Spread spread;
  for (const Band& band : bands) append(spread, band);
  return spread;
}

Spread identity_spread(std::int64_t size) { return spread_of({{size, false}}); }

Spread reduce_spread(const Node& reduce) {
  const Shape& full = reduce.operands[0]->shape;
  Spread spread;
  for (std::size_t axis = 0; axis < full.size(); ++axis) {
    append(spread, {full[axis], reduce.shape[axis] == 1});
  }
  return spread;
}

std::optional<Spread> broadcast_spread(const Node& view) {
  const Shape& source = view.operands[0]->shape;
  std::vector<bool> repeats(view.shape.size(), true);
  int previous = -1;
  for (std::size_t axis = 0; axis < source.size(); ++axis) {
    if (source[axis] == 1) continue;
    const AxisSource& from = view.as<kind::View>()->axes[axis];
    if (from.axis <= previous || from.step != 1 || view.shape[from.axis] != source[axis]) {
      return std::nullopt;
    }
    previous = from.axis;
    repeats[from.axis] = false;
  }
  Spread spread;
  for (std::size_t axis = 0; axis < repeats.size(); ++axis) {
    append(spread, {view.shape[axis], repeats[axis]});
  }
  return spread;
}

std::optional<Spread> compose(const Spread& outer, const Spread& inner) {
  Spread spread;
  auto next = inner.begin();
  Band pending;  // what is left of an inner band
  for (Band band : outer) {
    if (band.repeats) append(spread, band);
    while (!band.repeats && band.length > 1) {
      if (pending.length == 1) pending = *next++;
      const std::int64_t shared = std::min(band.length, pending.length);
      if (band.length % shared != 0 || pending.length % shared != 0) return std::nullopt;
      append(spread, {shared, pending.repeats});
      band.length /= shared;
      pending.length /= shared;
    }
  }
  return spread;
}

std::int64_t larger_size(const Spread& spread) {
  std::int64_t size = 1;
  for (const Band& band : spread) size *= band.length;
  return size;
}

std::int64_t smaller_size(const Spread& spread) {
  std::int64_t size = 1;
  for (const Band& band : spread) size *= band.repeats ? 1 : band.length;
  return size;
}

}  // namespace warpfuse
