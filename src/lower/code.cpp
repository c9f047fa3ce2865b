#include "lower/code.hpp"

#include <fmt/args.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "lower/bit_field.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

std::string literal(DType dtype, std::int64_t bits) {
  const std::string_view type = device_type(dtype);
  if (dtype == bool_) return bits != 0 ? "true" : "false";
  if (dtype == int32) return fmt::format("({})", bits);
  if (!is_float(dtype)) return fmt::format("static_cast<{}>({})", type, bits);
  const auto real = std::bit_cast<double>(bits);
  if (dtype == float64) {
    return std::isfinite(real)
               ? fmt::format("({:#})", real)
               : fmt::format("bit_cast<double>({:#x}ULL)", static_cast<std::uint64_t>(bits));
  }
  const auto single = static_cast<float>(real);
  return std::isfinite(single)
             ? fmt::format("({:#}F)", single)
             : fmt::format("bit_cast<float>({:#x}U)", std::bit_cast<std::uint32_t>(single));
}

/// ±(x slope + offset), where x is a product's sum and the others are modest constants. Rounding
/// those once more errs by less than the tensor cores' order of adding does.
struct Line {
  ValueId x, slope, offset;
  bool negated;
};

std::optional<Line> as_line(const Body& body, ValueId id) {
  const auto is = [&](ValueId of, Op op) {
    const auto* apply = body.values[of].as<value::Apply>();
    return apply != nullptr && apply->op == op;
  };
  const auto unsigned_part = [&](ValueId of) {
    return is(of, Op::negative) ? body.values[of].operands[0] : of;
  };
  const auto is_modest = [&](ValueId of) {
    const auto* constant = body.values[unsigned_part(of)].as<value::Constant>();
    return constant != nullptr && std::abs(std::bit_cast<double>(constant->bits)) <= 16;
  };
  const ValueId sum = unsigned_part(id);
  if (!is(sum, Op::multiply_add)) return std::nullopt;
  const std::vector<ValueId>& parts = body.values[sum].operands;
  const int x = is_modest(parts[0]) ? 1 : 0;
  if (!body.values[parts[x]].is<value::Accumulator>() || !is_modest(parts[1 - x]) ||
      !is_modest(parts[2]))
    return std::nullopt;
  return Line{parts[x], parts[1 - x], parts[2], sum != id};
}

}  // namespace

Code::Code(Source& source, int pass)
    : source_(source),
      body_(source.body),
      variables_(body_.values.size()),
      in_loop_(body_.values.size()) {
  for (const ValueId id : source.carried) {
    if (body_.values[id].pass <= pass) know(id, fmt::format("row.v{}", id));
  }
}

void Code::know(ValueId id, std::string variable) { variables_[id] = std::move(variable); }

// ---- Text

void Code::line(std::string_view statement) { text_ += fmt::format("    {}\n", statement); }
void Code::element_line(std::string_view statement) {
  loop_ += fmt::format("      {}\n", statement);
}
void Code::line_for(ValueId id, std::string_view statement) {
  body_.varies(id) ? element_line(statement) : line(statement);
}

void Code::end_elements() {
  if (!loop_.empty()) {
    line("WF_UNROLL for (int element = 0; element < pack_size; ++element) {");
    text_ += std::exchange(loop_, {});
    line("}");
  }
  text_ += std::exchange(after_loop_, {});
  in_loop_.assign(in_loop_.size(), false);
}

const std::string& Code::text() {
  end_elements();
  return text_;
}

// ---- Arithmetic

std::string Code::use(ValueId id) {
  if (knows(id)) return body_.varies(id) ? variables_[id] + "[element]" : variables_[id];
  const Value& value = body_.values[id];
  if (value.is<value::Constant, value::Scalar>()) return expression(id);
  std::string name = fmt::format("v{}", id);
  if (in_loop_[id]) return name;
  line_for(id, fmt::format("const {} {} = {};", device_type(value.dtype), name, expression(id)));
  if (body_.varies(id)) {
    in_loop_[id] = true;
  } else {
    know(id, name);
  }
  return name;
}

std::string Code::expression(ValueId id) {
  const Value& value = body_.values[id];
  const std::string_view type = device_type(value.dtype);
  const auto operand = [&](int i) { return use(value.operands[i]); };
  const auto operand_type = [&] { return body_.values[value.operands.back()].dtype; };
  KernelArguments& arguments = source_.arguments;

  const auto constant = [&](const value::Constant& constant) {
    if (constant.origin == nullptr) return literal(value.dtype, constant.bits);
    return arguments.number(
        fmt::format("constant{}", id), value.dtype,
        is_float(value.dtype) ? Number(std::bit_cast<double>(constant.bits)) : constant.bits);
  };
  const auto scalar = [&](const value::Scalar& scalar) {
    return arguments.from_slot(fmt::format("scalar{}", id), "double", {scalar.slot});
  };
  const auto position = [&](const value::Position& position) {
    // Knowing the low bits lets a whole pack share one test of which piece of a `concat` it is in.
    return source_.packing.counts_elements(body_, position.index)
               ? fmt::format("(({}) & -pack_size) + element", position_of(id, false))
               : position_of(id, true);
  };
  const auto apply = [&](const value::Apply& apply) {
    if (const auto field = converted_field(body_, id)) {
      return fmt::format("field_as_float<{}, {}, {}>({})", field->first, field->width,
                         field->is_signed, use(field->word));
    }
    if (apply.op == Op::convert) return fmt::format("convert<{}>({})", type, operand(0));
    if (const auto words = apply.op == Op::random_bits ? random_words(id) : std::nullopt)
      return *words + "[element]";
    if (const auto line = apply.fast && apply.op == Op::logistic ? as_line(body_, value.operands[1])
                                                                 : std::nullopt) {
      const std::string dividend = operand(0), x = use(line->x);
      const std::string slope = use(line->slope), offset = use(line->offset);
      return fmt::format("fast_logistic({0}, {1}, {2}{3}, {2}{4})", dividend, x,
                         line->negated ? "-" : "", slope, offset);
    }
    if (apply.decay) {
      const std::string first = operand(0);
      return fmt::format("{}({}{})", apply.op == Op::exp ? "fast_decay" : "decay_rate", first,
                         value.operands.size() > 1 ? ", " + operand(1) : "");
    }
    fmt::dynamic_format_arg_store<fmt::format_context> operands;
    for (const ValueId each : value.operands) operands.push_back(use(each));
    const OpInfo& op = info(apply.op);
    return fmt::vformat(apply.fast                 ? op.cuda_fast
                        : is_float(operand_type()) ? op.cuda_float
                                                   : op.cuda_integer,
                        operands);
  };
  const auto round = [&](const value::Round& round) {
    return fmt::format("round_to<{}>({})", device_type(round.to), operand(0));
  };
  const auto divide = [&](const value::Divide& divide) {
    const bool never_negative = body_.values[value.operands[0]].range.low >= 0;
    const std::string divider =
        arguments.divider(fmt::format("divider{}", id), operand_type(), divide.divisor);
    return fmt::format("{}.{}{}({})", divider, never_negative ? "" : "floor_",
                       divide.remainder ? "remainder" : "quotient", operand(0));
  };
  const auto check = [&](const value::CheckedIndex& check) {
    const std::string index = operand(0);
    const std::string length = arguments.number(fmt::format("length{}", id), int64, check.length);
    if (check.out_of_range == OutOfRange::ignore) {
      return fmt::format("index_or_none({}, {})", index, length);
    }
    const std::string live = exists(id, value.operands.size() > 1 ? value.operands[1] : no_value);
    const int cause = static_cast<int>(check.out_of_range);
    const std::string fault =
        arguments.from_slot(fmt::format("fault{}", cause), "unsigned long long*",
                            {Slots::fault, cause * std::int64_t{sizeof(Fault)}});
    return fmt::format("index_or_fault<{}>({}, {}, {}, {})",
                       check.out_of_range == OutOfRange::raise, index, length, live, fault);
  };
  const auto product = [&](const value::Accumulator& product) {
    const std::string sum = fmt::format("sums[{}][element]", product.number);
    return value.dtype == int32 ? fmt::format("bit_cast<int>({})", sum) : sum;
  };
  const auto tap = [&](const value::Tap& tap) {
    return fmt::format("taps({}, {{{}}}, element)", tap.window, fmt::join(tap.offsets, ", "));
  };
  const auto interior = [](const value::Interior&) -> std::string {
    return "has_bit(at.interior, element)";
  };
  const auto draw = [&](const value::Draw& draw) {
    const std::string state = arguments.from_slot("random", "long long*", {Slots::random_state});
    return fmt::format("atomic_add({}, {})", state, arguments.number("draws", int64, draw.count));
  };
  const auto state = [&](const value::State&) { return operand(0); };  // before it is carried
  const auto other = [&](const auto&) -> std::string {
    fail("internal error: value {} is used before it is loaded or reduced", id);
  };
  return std::visit(Overloaded{constant, scalar, position, apply, round, divide, check, product,
                               tap, interior, draw, state, other},
                    value.kind);
}

std::optional<std::string> Code::random_words(ValueId id) {
  const std::vector<ValueId>& operands = body_.values[id].operands;
  ValueId position = operands[2];
  if (body_.values[position].kind == Value::Kind(value::Apply{Op::convert}))
    position = body_.values[position].operands[0];
  const auto* counted = body_.values[position].as<value::Position>();
  if (counted == nullptr || !source_.packing.counts_elements(body_, counted->index) ||
      source_.packing.pack_size < 4 || body_.varies(operands[0]) || body_.varies(operands[1])) {
    return std::nullopt;
  }
  const std::string seed = use(operands[0]), counter = use(operands[1]);
  line(fmt::format("const RandomWords<pack_size> words{}({}, {}, {});", id, seed, counter,
                   position_of(position, false)));
  return fmt::format("words{}", id);
}

// ---- Addresses

std::string Code::position_of(ValueId id, bool of_element) {
  const std::string start = source_.arguments.number(
      fmt::format("start{}", id), source_.packing.index, body_.values[id].index()->offset);
  return fmt::format("{} + {}", start, sum(id, of_element));
}

std::string Code::stride(ValueId id, int axis) {
  if (const auto alike = source_.strides_of.find(id); alike != source_.strides_of.end())
    id = alike->second;
  const std::int64_t stride = body_.values[id].index()->strides[axis];
  if (stride == 1 && axis == body_.inner) return "1";
  return source_.arguments.number(fmt::format("stride{}_{}", id, axis), source_.packing.index,
                                  stride);
}

std::string Code::sum(ValueId id, bool of_element) {
  const Affine& index = *body_.values[id].index();
  const int step = source_.runs.contains(id) ? source_.runs.at(id).step : 0;
  std::vector<std::string> terms;
  for (int axis = 0; axis < body_.rank(); ++axis) {
    if (index.strides[axis] == 0) continue;
    const bool is_step = axis == body_.rank() - 1 && step != 0;
    const std::string scale = is_step ? fmt::to_string(step) : stride(id, axis);
    terms.push_back(of_element && axis == body_.inner ? fmt::format("(at[{}] + element)", axis)
                                                      : fmt::format("at[{}]", axis));
    if (scale != "1") terms.back() += " * " + scale;
  }
  for (const auto [value, stride] : index.terms) {
    const std::string scale = source_.arguments.number(fmt::format("scale{}_{}", id, terms.size()),
                                                       source_.packing.index, stride);
    terms.push_back(fmt::format("{} * {}", use(value), scale));
  }
  return terms.empty() ? "0" : fmt::format("{}", fmt::join(terms, " + "));
}

std::string Code::pointer(ValueId id, std::int64_t offset) {
  const Access& access = *body_.values[id].access();
  const bool reads = body_.values[id].is<value::Load>();
  return source_.arguments.from_slot(
      fmt::format("{}{}", reads ? "from" : "to", id),
      fmt::format("{}{}*", reads ? "const " : "", source_.element_type(id)),
      {access.array.slot, access.array.offset + offset * itemsize(access.dtype)});
}

std::string Code::address(ValueId id, bool of_element) {
  const std::string array = pointer(id, body_.values[id].index()->offset);
  return fmt::format("{} + ({})", array, sum(id, of_element));
}

std::string Code::place_in(const Run& run) {
  const std::string array = pointer(
      run.first, body_.values[run.first].index()->offset - source_.runs.at(run.first).offset);
  const std::string start = sum(run.first, false);
  if (run.step == 0) return fmt::format("{} + ({}), {}, true", array, start, run.offset);
  return fmt::format("{0} + ({1} - at.lag * {2}), at.lag * {2} + {3}, at.batched", array, start,
                     run.step, run.offset);
}

std::string Code::step(ValueId id) {
  const Access& access = *body_.values[id].access();
  const auto shift = source_.packing.every_other_shift(body_, access);
  if (shift && body_.values[id].is<value::Load>()) {
    const bool is_whole =
        access.guard == no_value && access.index.offset >= 0 && (*shift == 0 || *shift == 1);
    return fmt::format("{}EveryOther<{}>{{}}", is_whole ? "" : "Masked", *shift);
  }
  if (access.index.strides[body_.inner] != 1 || access.misaligned()) return stride(id, body_.inner);
  const Packing& packing = source_.packing;
  if (packing.aligns(body_, access)) return "Aligned{}";
  const bool streams_in = body_.values[id].is<value::Load>() && body_.streams(id) &&
                          !packing.shifted && !source_.staging.slots.contains(id);
  return streams_in ? fmt::format("Unaligned<{}>{{}}", packing.alignment(body_, access))
                    : "Adjacent{}";
}

std::string Code::exists(ValueId id, ValueId guard) {
  const std::string present = body_.varies(id) ? "has_bit(at.mask, element)" : "at.mask != 0";
  return guard == no_value ? present : fmt::format("{} && {}", present, use(guard));
}

std::string Code::mask(ValueId id) {
  const ValueId guard = body_.values[id].access()->guard;
  if (guard == no_value) {
    if ((body_.values[id].axes & source_.masked_axes) != 0) return "at.mask";
    return source_.packing.ragged ? "at.columns" : "whole_pack<pack_size>";
  }
  if (!body_.varies(guard)) return fmt::format("{} ? at.mask : 0", use(guard));
  if (masks_.insert(guard).second) {
    line(fmt::format("Mask mask{} = 0;", guard));
    element_line(fmt::format("mask{} |= Mask{{{}}} << element;", guard, use(guard)));
    end_elements();
  }
  // A load that is known to be whole or else empty needs no code for single elements.
  return is_same_in_pack(guard) ? fmt::format("has_bit(mask{}, 0) ? at.mask : 0", guard)
                                : fmt::format("at.mask & mask{}", guard);
}

bool Code::is_same_in_pack(ValueId guard) const {
  if (!body_.varies(guard)) return true;
  const Value& test = body_.values[guard];
  const auto* apply = test.as<value::Apply>();
  if (apply == nullptr) return false;
  if (apply->op == Op::bitwise_and)
    return std::ranges::all_of(test.operands, [&](ValueId id) { return is_same_in_pack(id); });
  if (apply->op != Op::less && apply->op != Op::less_equal) return false;
  // The sign of a position: `position < 0`, or `0 <= position`.
  const int side = apply->op == Op::less ? 0 : 1;
  const auto* position = body_.values[test.operands[side]].as<value::Position>();
  return position != nullptr && source_.packing.counts_elements(body_, position->index) &&
         body_.values[test.operands[1 - side]].kind == Value::Kind(value::Constant{});
}

// ---- Loads and results

std::vector<ValueId> Code::first_loads(const std::vector<ValueId>& targets) const {
  // A load that a product, a tap or a state addresses has to wait for it.
  std::vector<bool> waits;
  waits.reserve(body_.values.size());
  for (const Value& value : body_.values) {
    waits.push_back(value.is<value::Accumulator, value::Tap, value::State>() ||
                    std::ranges::any_of(value.operands, [&](ValueId id) { return waits[id]; }));
  }
  const auto is_load = [&](ValueId id) { return body_.values[id].is<value::Load>() && !waits[id]; };
  auto needed = body_.needed_for(targets, [&](ValueId id) { return knows(id) || is_load(id); });
  std::erase_if(needed, [&](ValueId id) { return knows(id) || !is_load(id); });
  return needed;
}

void Code::load_for(const std::vector<ValueId>& targets, bool from_staging) {
  for (const ValueId id : body_.needed_for(targets, [&](ValueId id) { return knows(id); })) {
    if (!knows(id) && body_.values[id].is<value::Load>()) load(id, from_staging);
  }
}

void Code::load(ValueId id, bool from_staging) {
  const std::string name = fmt::format("v{}", id);
  const bool or_nan = body_.values[id].as<value::Load>()->or_nan;
  if (const auto run = source_.runs.find(id); run != source_.runs.end()) {
    line(fmt::format("const auto {} = load_in_run<{}>({}){};", name, run->second.size,
                     place_in(run->second), body_.moves_packs(id) ? "" : "[0]"));
  } else if (body_.moves_packs(id)) {
    const auto slot = source_.staging.slots.find(id);
    const std::string present = mask(id);
    const std::string from = address(id);
    std::string found = fmt::format("{}, {}, {}", from, step(id), present);
    if (from_staging && slot != source_.staging.slots.end()) {
      found = fmt::format("staged.get({}, {})", slot->second, found);
      if (or_nan) found = fmt::format("nan_unless({}, {})", present, found);
    } else {
      found = fmt::format("load_pack<pack_size{}>({})", or_nan ? ", true" : "", found);
    }
    line(fmt::format("const auto {} = {};", name, found));
  } else {
    const std::string from = address(id, true);
    const std::string found = fmt::format("load_one{}({}, {})", or_nan ? "<true>" : "", from,
                                          exists(id, body_.values[id].access()->guard));
    if (body_.varies(id)) {
      line(fmt::format("{} {};", source_.variable_type(id), name));
      element_line(fmt::format("{}[element] = {};", name, found));
      end_elements();
    } else {
      line(fmt::format("const auto {} = {};", name, found));
    }
  }
  know(id, name);
}

void Code::store(ValueId id) {
  const auto& [access, update] = *body_.values[id].as<value::Store>();
  const ValueId from = body_.values[id].operands[0];
  if (const auto run = source_.runs.find(id); run != source_.runs.end()) {
    const std::string place = place_in(run->second);
    return line_for(id, fmt::format("store_in_run<{}>({}, next.held{}, {});",
                                    run->second.step != 0 ? "reverse" : "false", place,
                                    run->second.first, use(from)));
  }
  if (!body_.moves_packs(id)) {
    const std::string_view write = update == Update::set   ? "store_one"
                                   : update == Update::add ? "atomic_add"
                                                           : "atomic_max";
    const std::string condition = exists(id, access.guard);
    const std::string to = address(id, true);
    return line_for(id, fmt::format("if ({}) {}({}, convert<{}>({}));", condition, write, to,
                                    device_type(body_.values[id].dtype), use(from)));
  }

  // A pack that is only moved stays packed.
  const std::string type = source_.element_type(id);
  std::string packed = variables_[from];
  if (source_.variable_type(from) != fmt::format("Pack<{}, pack_size>", type)) {
    line(fmt::format("{} v{};", source_.variable_type(id), id));
    element_line(fmt::format("v{}[element] = {};", id, use(from)));
    packed = fmt::format("pack<{}>(v{})", type, id);
  }
  if (const ValueId partner = source_.packing.partner(body_, id); partner > id) {
    know(id, packed);  // for the odd elements' store
  } else if (partner != no_value) {
    const Packing both{.pack_size = 2 * source_.packing.pack_size};
    const std::string to = address(partner);
    after_loop_ += fmt::format(
        "    store_pack({}, {}{{}}, whole_pack<2 * pack_size>, interleave({}, {}));\n", to,
        both.aligns(body_, *body_.values[partner].access()) ? "Aligned" : "Adjacent",
        variables_[partner], packed);
  } else if (source_.staging.slots.contains(id)) {
    const std::string to = address(id);
    after_loop_ += fmt::format("    staged.put({}, {}, {}, {});\n", source_.staging.slots.at(id),
                               to, step(id), packed);
  } else {
    const std::string present = mask(id);
    const std::string to = address(id);
    after_loop_ += fmt::format("    store_pack({}, {}, {}, {});\n", to, step(id), present, packed);
  }
}

void Code::keep(ValueId id) {
  line(fmt::format("{} kept{};", source_.variable_type(id), id));
  element_line(fmt::format("kept{}[element] = {};", id, use(id)));
  after_loop_ += fmt::format("    in.v{0}.put(kept{0});\n", id);
}

void Code::assign(std::string_view row, ValueId carried, ValueId from) {
  line_for(carried, fmt::format("{}.v{}{} = {};", row, carried,
                                body_.varies(carried) ? "[element]" : "", use(from)));
}

void Code::carry(int pass) {
  std::vector<ValueId> due = source_.carried;
  std::erase_if(due, [&](ValueId id) {
    return body_.values[id].pass != pass || body_.values[id].is<value::Reduced>();
  });
  load_for(due);
  for (const ValueId id : due) {
    body_.values[id].is<value::Load>() ? line(fmt::format("row.v{0} = v{0};", id))
                                       : assign("row", id, id);
  }
  end_elements();
}

void Code::accumulate(ValueId id) {
  std::vector<std::string> parts;
  for (const ValueId operand : body_.values[id].operands) parts.push_back(use(operand));
  if (is_among(body_.values[id].as<value::Reduced>()->reduction,
               {Reduction::sum_exp, Reduction::squared_deviations})) {
    parts.emplace_back("1");  // its weight, or its count
  }
  line(fmt::format("{} terms{}[pack_size];", source_.state_type(id), id));
  element_line(fmt::format("terms{}[element] = {{{}}};", id, fmt::join(parts, ", ")));
  after_loop_ += fmt::format("    accumulate(totals.v{0}, terms{0}, {1});\n", id,
                             source_.packing.ragged ? "at.mask" : "whole_pack<pack_size>");
}

}  // namespace warpfuse
