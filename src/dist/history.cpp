#include "dist/history.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "device/transport.hpp"

namespace warpfuse::dist {

std::vector<Partner>*& traced_partners() {
  static thread_local std::vector<Partner>* partners = nullptr;
  return partners;
}

std::uint64_t note_call(const std::shared_ptr<const Ranks>& ranks, std::string_view call) {
  std::vector<Partner>* partners = traced_partners();
  if (partners == nullptr || ranks->size == 1) return 0;
  auto partner = std::ranges::find(*partners, ranks, &Partner::ranks);
  if (partner == partners->end()) partner = partners->insert(partner, {ranks});
  return partner->history = std::hash<std::string>()(fmt::format("{} {}", partner->history, call));
}

std::string describe_call(const Partner& partner) {
  return fmt::format("call {} (#{:x})", partner.ranks->calls, partner.history);
}

std::string describe(const kind::Collective& how, const Spec& operand) {
  return fmt::format("{} of {}{} (#{:x})", name(how.exchange), name(operand.dtype), operand.shape,
                     how.tag);
}

}  // namespace warpfuse::dist
