#include "runtime/lifetimes.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <memory_resource>

#include "runtime/layout.hpp"
#include "step/workspace.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// An allocation takes the host about as long as the GPU needs to write and read this much.
constexpr std::int64_t max_small_room = 4 << 20;
/// A small room is also at most this part of what the plan moves, so sharing wastes little.
constexpr std::int64_t small_room_divisor = 256;

void add_used_slots(const Step& step, std::vector<int>& slots) {
  const auto kernel = [&](const KernelCall& call) {
    for (const Patch& patch : call.patches) slots.push_back(patch.slot);
  };
  const auto product = [&](const MatmulCall& call) {
    for (const Address& each : {call.a.address, call.b.address, call.c.address, call.scratch})
      slots.push_back(each.slot);
    if (call.bias) slots.push_back(call.bias->slot);
  };
  const auto opaque = [&](const OpaqueCall& call) {
    for (const OpaqueCall::Array& array : call.operands) slots.push_back(array.address.slot);
    for (const OpaqueCall::Array& array : call.results) slots.push_back(array.address.slot);
    slots.push_back(call.scratch.slot);
  };
  const auto loop = [&](const LoopCall& call) {
    for (const Step& each : call.steps) add_used_slots(each, slots);
  };
  std::visit(Overloaded{kernel, product, opaque, loop}, step.call);
}

/// The slots that the first of these steps reads only where it writes `slot`.
std::vector<int> read_in_place_of(int slot, std::span<const Step> steps) {
  // The last step of its group lists the accesses.
  const auto listing = std::ranges::find_if_not(steps, &std::vector<Address>::empty, &Step::writes);
  if (listing == steps.end()) return {};
  std::map<int, bool> spared;
  for (const auto& [array, in_place_of] : listing->reads)
    spared.try_emplace(array.slot, true).first->second &= std::ranges::count(in_place_of, slot) > 0;
  std::vector<int> slots;
  for (const auto& [read, is_spared] : spared) {
    if (is_spared) slots.push_back(read);
  }
  return slots;
}

/// Of a room that only this step uses. A product may need less scratch than was set aside for it.
std::int64_t used_bytes(const Step& step, int slot, std::int64_t planned) {
  const auto* product = std::get_if<MatmulCall>(&step.call);
  if (product == nullptr || product->scratch.slot != slot) return planned;
  std::vector<int> slots;
  add_used_slots(step, slots);
  if (std::ranges::count(slots, slot) > 1) return planned;
  return product->scratch.offset + std::max<std::int64_t>(product->scratch_bytes, 1);
}

}  // namespace

Lifetimes::Lifetimes(const Plan& plan) : slots_(plan.slots), turns_(plan.steps.size()) {
  std::vector<int> first(slots_.count() + plan.rooms.size(), -1), last = first;
  std::vector<int> used;
  bool is_sending = false;
  std::int64_t moved = 0;
  for (int number = 0; const Step& step : plan.steps) {
    if (!is_sending) used.clear();  // a collective uses its arrays until a step joins it
    add_used_slots(step, used);
    is_sending = (is_sending || step.collective() != nullptr) && !step.joins;
    for (const int slot : used) {
      if (first[slot] < 0) first[slot] = number;
      last[slot] = number;
    }
    moved += std::min(step.bytes, max_small_room * small_room_divisor);
    ++number;
  }

  for (int i = 0; i < slots_.input_count; ++i) {
    const int after = last[Slots::input(i)] + 1;
    if (after < std::ssize(turns_)) turns_[after].dropped.push_back(i);
  }
  const auto fresh = [&](int index, int slot) {
    Fresh array{index};
    for (const int read : read_in_place_of(slot, std::span(plan.steps).subspan(first[slot]))) {
      if (read >= Slots::input(0) && read < slots_.output(0) && last[read] == first[slot])
        array.may_overwrite.push_back(read - Slots::input(0));
    }
    return array;
  };
  for (int i = 0; i < slots_.output_count; ++i) {
    const int slot = slots_.output(i);
    if (first[slot] >= 0) turns_[first[slot]].outputs.push_back(fresh(i, slot));
  }
  for (int i = 0; i < std::ssize(plan.rooms); ++i) {
    const int slot = slots_.room(i);
    std::int64_t& bytes = room_bytes_.emplace_back(plan.rooms[i].bytes);
    if (first[slot] < 0) continue;
    if (first[slot] == last[slot]) bytes = used_bytes(plan.steps[first[slot]], slot, bytes);
    turns_[first[slot]].rooms.push_back(fresh(i, slot));
    turns_[last[slot]].freed.push_back(i);
  }
  share_small_rooms(std::min(max_small_room, moved / small_room_divisor));
}

void Lifetimes::share_small_rooms(std::int64_t most_bytes) {
  const auto is_small = [&](int room) { return room_bytes_[room] <= most_bytes; };
  Workspace workspace(0);
  std::map<int, Address> placed;
  for (Turn& turn : turns_) {
    for (const auto& [room, inputs] : turn.rooms) {
      if (is_small(room)) placed[room] = workspace.allocate(room_bytes_[room]);
    }
    for (const int room : turn.freed) {
      if (is_small(room)) workspace.release(placed[room]);
    }
    std::erase_if(turn.rooms, [&](const Fresh& room) { return is_small(room.index); });
    std::erase_if(turn.freed, is_small);
  }
  for (const auto& [room, address] : placed)
    shared_.push_back({slots_.room(room), workspace.rooms()[address.slot].offset});
  room_bytes_.push_back(workspace.bytes());
}

void Lifetimes::follow(const Call& call, Keeper& keeper, std::span<std::uint64_t> words,
                       const Queue& queue) const {
  static constexpr std::int64_t zero = 0;
  const ArrayView absent{.shape = {&zero, 1}};
  alignas(std::max_align_t) std::array<std::byte, 8192> buffer;  // keeps most calls off the heap
  std::pmr::monotonic_buffer_resource memory(buffer.data(), buffer.size());
  std::pmr::vector<ArrayView> readable(call.inputs.begin(), call.inputs.end(), &memory);
  // The outputs, and then the rooms.
  std::pmr::vector<ArrayView> writable(call.outputs.size() + room_bytes_.size(), absent, &memory);
  std::pmr::vector<std::shared_ptr<void>> rooms(room_bytes_.size(), &memory);
  std::pmr::vector<bool> is_lent(call.inputs.size(), false, &memory);  // to a room, which drops it

  const auto take_input = [&](const Fresh& array, std::int64_t bytes,
                              std::optional<DType> dtype) -> std::optional<int> {
    for (const int index : array.may_overwrite) {
      ArrayView& input = readable[index];
      if (!keeper.is_donated(index) || (dtype && input.dtype != *dtype)) continue;
      const bool is_aligned =
          !input.location || reinterpret_cast<std::uintptr_t>(input.data) % vector_bytes == 0;
      if (const auto [begin, end] = extent(input); !is_aligned || begin != 0 || end != bytes)
        continue;
      input = absent;
      return index;
    }
    return std::nullopt;
  };
  const auto make_output = [&](const Fresh& output) {
    ArrayView& array = writable[output.index] = call.outputs[output.index];
    if (array.data == nullptr) {
      const auto over = take_input(output, extent(array).end, array.dtype);
      array.data = keeper.make_output(output.index, over);
    }
    return reinterpret_cast<std::uintptr_t>(array.data);
  };
  const auto make_room = [&](const Fresh& room) {
    const std::int64_t& bytes = room_bytes_[room.index];
    std::shared_ptr<void>& owner = rooms[room.index];
    if (const auto over = take_input(room, bytes, std::nullopt)) {
      is_lent[*over] = true;
      owner = {call.inputs[*over].data, [&keeper, over](void*) { keeper.drop_input(*over); }};
    } else {
      owner = keeper.make_room(bytes);
    }
    writable[call.outputs.size() + room.index] = {owner.get(), uint8, {&bytes, 1}};
    return reinterpret_cast<std::uintptr_t>(owner.get());
  };

  const std::uint64_t start =
      shared_.empty() ? 0 : make_room({static_cast<int>(room_bytes_.size()) - 1});
  for (const auto& [slot, offset] : shared_) words[slot] = start + offset;
  for (std::size_t step = 0; step < turns_.size(); ++step) {
    const Turn& turn = turns_[step];
    for (const int input : turn.dropped) {
      if (!is_lent[input]) keeper.drop_input(input);
      readable[input] = absent;
    }
    for (const Fresh& output : turn.outputs)
      words[slots_.output(output.index)] = make_output(output);
    for (const Fresh& room : turn.rooms) words[slots_.room(room.index)] = make_room(room);
    queue(step, readable, writable);
    for (const int room : turn.freed) {
      rooms[room] = nullptr;
      writable[call.outputs.size() + room] = absent;
    }
  }
}

}  // namespace warpfuse
