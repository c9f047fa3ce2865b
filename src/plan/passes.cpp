#include "plan/passes.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "support.hpp"

namespace warpfuse {
namespace {

/// `visit` gets every address that the step holds, and may change it.
void visit_addresses(Step& step, const std::function<void(Address&)>& visit) {
  const auto kernel = [&](KernelCall& call) {
    for (Patch& patch : call.patches) {
      Address address{patch.slot};
      std::memcpy(&address.offset, &call.arguments[patch.position], sizeof(address.offset));
      visit(address);
      std::memcpy(&call.arguments[patch.position], &address.offset, sizeof(address.offset));
      patch.slot = address.slot;
    }
  };
  const auto product = [&](MatmulCall& call) {
    for (Address* each : {&call.a.address, &call.b.address, &call.c.address, &call.scratch})
      visit(*each);
    if (call.bias) visit(*call.bias);
  };
  const auto opaque = [&](OpaqueCall& call) {
    for (OpaqueCall::Array& array : call.operands) visit(array.address);
    for (OpaqueCall::Array& array : call.results) visit(array.address);
    visit(call.scratch);
  };
  const auto loop = [&](LoopCall& call) {
    for (Step& each : call.steps) visit_addresses(each, visit);
    if (call.condition) visit(*call.condition);
  };
  std::visit(Overloaded{kernel, product, opaque, loop}, step.call);
  for (Read& read : step.reads) visit((read = {read.array}).array);
  std::ranges::for_each(step.writes, visit);
  if (step.gate) visit(step.gate->address);
}

bool may_ride(const Step& step) {
  const auto* call = std::get_if<KernelCall>(&step.call);
  return call != nullptr && call->riding_threads > 0 && !step.joins && !step.gate;
}

}  // namespace

Step relocated(Step step, const std::vector<Address>& slots) {
  visit_addresses(step, [&](Address& address) {
    address = {slots[address.slot].slot, slots[address.slot].offset + address.offset};
  });
  return step;
}

std::vector<Step> take_late_records(Plan& pass, int first, int end) {
  const auto is_record = [&](const Address& array) {
    return array.slot >= first && array.slot < end;
  };
  const auto is_result = [&](const Read& read) { return read.array.slot >= pass.slots.output(0); };
  const auto is_intermediate = [&](const Read& read) {
    return read.array.slot >= pass.slots.room(0);
  };
  const auto late = std::ranges::stable_partition(pass.steps, [&](const Step& step) {
    return !may_ride(step) || !std::ranges::all_of(step.writes, is_record) ||
           std::ranges::none_of(step.reads, is_result) ||
           std::ranges::any_of(step.reads, is_intermediate);
  });
  std::vector<Step> taken(std::move_iterator(late.begin()), std::move_iterator(late.end()));
  pass.steps.erase(late.begin(), late.end());
  return taken;
}

void share_launches(std::vector<Step>& steps, const std::set<int>& written, Families families) {
  std::vector<std::set<int>> touched(steps.size());  // of the written slots
  for (std::size_t i = 0; i < steps.size(); ++i) {
    visit_addresses(steps[i], [&](const Address& address) {
      if (written.contains(address.slot)) touched[i].insert(address.slot);
    });
  }
  const auto finds_host = [&](std::ptrdiff_t rider, int direction) {
    for (auto host = rider + direction; host >= 0 && host < std::ssize(steps); host += direction) {
      const auto is_shared = [&](int slot) { return touched[host].contains(slot); };
      // A collective is under way until a step joins it.
      if (std::ranges::any_of(touched[rider], is_shared) || steps[host].joins ||
          steps[host].collective() != nullptr) {
        return false;
      }
      for (const Family* family : families) {
        if (family->ride == nullptr || !family->ride(steps[rider], steps[host])) continue;
        touched[host].merge(touched[rider]);
        return true;
      }
    }
    return false;
  };
  // The smallest go first, since a host can no longer ride.
  std::vector<std::ptrdiff_t> riders(steps.size());
  std::iota(riders.begin(), riders.end(), 0);
  std::ranges::stable_sort(riders, {}, [&](std::ptrdiff_t i) { return steps[i].bytes; });
  std::vector<bool> rides(steps.size());
  for (const std::ptrdiff_t i : riders) {
    if (!may_ride(steps[i]) || !(finds_host(i, -1) || finds_host(i, 1))) continue;
    rides[i] = true;
    steps[i] = {.call = LoopCall{}};
    touched[i].clear();
  }
  std::vector<Step> left;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    if (!rides[i]) left.push_back(std::move(steps[i]));
  }
  steps = std::move(left);
}

}  // namespace warpfuse
