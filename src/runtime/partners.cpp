#include "runtime/partners.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "dist/history.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Each once, with how often it runs, since ranks may unroll a loop in different ways.
std::string list_collectives(const Plan& plan, const dist::Partner& partner) {
  std::vector<std::string> order;
  std::map<std::string, std::int64_t> runs;
  for (const auto& [step, times] : leaves_of(plan.steps)) {
    const kind::Collective* how = step.collective();
    if (how == nullptr || how->ranks != partner.ranks) continue;
    const std::string what = dist::describe(*how, std::get<OpaqueCall>(step.call).operands[0].spec);
    if (!runs.contains(what)) order.push_back(what);
    runs[what] += times;
  }
  std::string text;
  for (const std::string& what : order) text += fmt::format(", {} x {}", runs[what], what);
  return text;
}

}  // namespace

Partners::Partners(const Plan& plan, Device& device, bool profiling) {
  for (const dist::Partner& partner : plan.partners) {
    groups_.push_back({partner, partner.ranks->transport(&device, profiling),
                       (profiling ? " as a profile" : "") + list_collectives(plan, partner)});
  }
}

Device::LibraryCall Partners::load(const OpaqueCall& collective) const {
  const auto& how = std::get<kind::Collective>(collective.kind);
  const auto group =
      std::ranges::find(groups_, how.ranks, [](const Group& each) { return each.partner.ranks; });
  if (group == groups_.end())
    fail("dist: a collective of another trace is used; pass its result as an argument");
  return [how, transport = group->transport, from = collective.operands[0],
          to = collective.results[0]](std::span<const std::uint64_t> slots, Stream stream) {
    transport->start({how.exchange, how.by, from.spec.dtype, from.address.in(slots), from.bytes(),
                      to.address.in(slots), to.bytes()},
                     stream);
  };
}

void Partners::compare(Stream stream) const {
  for (const Group& group : groups_) {
    group.transport->compare(dist::describe_call(group.partner) + group.collectives,
                             !std::exchange(group.agreed, true), stream);
    if (groups_.size() > 1) join(stream);
  }
}

void Partners::join(Stream stream) const {
  for (const Group& group : groups_) group.transport->join(stream);
}

}  // namespace warpfuse
