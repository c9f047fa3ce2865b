#include "lower/source.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "lower/code.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// A word for a kernel's name. The heaviest are chosen.
struct Word {
  std::string_view text;
  int weight = 0;
};

/// Values that print alike must give one word, or equal kernels would be compiled twice.
std::optional<Word> word_for(const Value& value) {
  constexpr int most = std::numeric_limits<int>::max();
  if (const auto* reduced = value.as<value::Reduced>()) return Word{name(reduced->reduction), most};
  if (value.is<value::CheckedIndex>()) return Word{"index", most};
  const auto* apply = value.as<value::Apply>();
  if (apply == nullptr || info(apply->op).cuda_float == "{0}") return std::nullopt;
  const OpInfo& op = info(apply->op == Op::divide_by_shared ? Op::divide : apply->op);
  return Word{op.name, op.cost};
}

/// "_max_exp_sum": the body's reductions and costliest operations, in their order.
std::string words_for(const Body& body) {
  constexpr std::size_t max_words = 4;
  std::vector<Word> words;
  for (const Value& value : body.values) {
    const std::optional<Word> word = word_for(value);
    if (word && std::ranges::count(words, word->text, &Word::text) == 0) words.push_back(*word);
  }
  // Nearly every kernel adds and multiplies.
  const auto is_cheap = [](const Word& word) { return word.weight <= 1; };
  if (!std::ranges::all_of(words, is_cheap)) std::erase_if(words, is_cheap);
  while (words.size() > max_words) words.erase(std::ranges::min_element(words, {}, &Word::weight));
  std::string text;
  for (const Word& word : words) text += fmt::format("_{}", word.text);
  return text;
}

}  // namespace

DType kept_type(const Body& body, ValueId id) {
  const auto* round = body.values[id].as<value::Round>();
  return round != nullptr && itemsize(round->to) == 2 ? round->to : float32;
}

Source::Source(const Body& body, const Packing& packing, const Shape& steps, Staging staging)
    : body(body), packing(packing), staging(std::move(staging)) {
  constant("rank", body.rank());
  constant("inner", body.inner);
  constant("pack_size", packing.pack_size);
  flag("ragged", packing.ragged);
  arguments.dividers("steps", packing.index, steps);
  if (!packing.ragged) return;

  arguments.number("inner_length", packing.index, body.axes[body.inner].length);
  Code code(*this);
  code.line(packing.shifted
                ? fmt::format("return past_boundary<pack_size>({});", code.address(body.main))
                : "return 0;");
  function("int misalignment(const At& at)", code);
}

void Source::constant(std::string_view name, int value) {
  constants_ += fmt::format("  static constexpr int {} = {};\n", name, value);
}

void Source::flag(std::string_view name, bool value) {
  constants_ += fmt::format("  static constexpr bool {} = {};\n", name, value);
}

void Source::alias(std::string_view name, std::string_view type) {
  constants_ += fmt::format("  using {} = {};\n", name, type);
}

void Source::function(std::string_view signature, Code& code, bool inlined) {
  members_ += fmt::format("\n  {} {} const {{\n{}  }}\n", inlined ? "WF_DEVICE" : "WF_OUT_OF_LINE",
                          signature, code.text());
}

void Source::result(std::string_view name, ValueId id, DType dtype, std::string_view parameters,
                    bool from_staging, bool inlined) {
  const std::string type = fmt::format("PerElement<{}, pack_size>", device_type(dtype));
  Code code(*this);
  code.load_for({id}, from_staging);
  code.line(type + " result;");
  code.element_line(fmt::format("result[element] = {};", code.use(id)));
  code.end_elements();
  code.line("return result;");
  function(fmt::format("{} {}(const At& at{})", type, name, parameters), code, inlined);
}

std::string Source::element_type(ValueId id) const {
  const Access& access = *body.values[id].access();
  const std::string_view type = device_type(access.dtype);
  return access.misaligned() ? fmt::format("Misaligned<{}>", type) : std::string(type);
}

std::string Source::variable_type(ValueId id) const {
  if (body.values[id].is<value::Load>() && body.moves_packs(id)) {
    return fmt::format("Pack<{}, pack_size>", element_type(id));
  }
  const std::string_view type = device_type(body.values[id].dtype);
  return body.varies(id) ? fmt::format("PerElement<{}, pack_size>", type) : std::string(type);
}

std::string Source::state_type(ValueId reduced) const {
  const Value& value = body.values[reduced];
  const auto [reduction, fast, peak_of] = *value.as<value::Reduced>();
  const std::string_view type = device_type(value.dtype);
  switch (reduction) {
    case Reduction::sum: return fmt::format("Sum<{}>", type);
    case Reduction::prod: return fmt::format("Prod<{}>", type);
    case Reduction::sum_exp: return fmt::format("SumExp<{}, {}>", type, fast);
    case Reduction::squared_deviations: return fmt::format("Welford<{}>", type);
    case Reduction::max:
    case Reduction::min: return fmt::format("Extremum<{}, {}>", type, reduction == Reduction::max);
    default:
      return fmt::format("ArgExtremum<{}, {}, {}>",
                         device_type(body.values[value.operands[0]].dtype), type,
                         reduction == Reduction::argmax);
  }
}

void Source::print_row(std::vector<ValueId> values) {
  carried = std::move(values);
  std::string members;
  for (const ValueId id : carried) members += fmt::format("    {} v{};\n", variable_type(id), id);
  for (const auto& [id, run] : runs) {
    if (body.values[id].is<value::Store>() && run.first == id)
      members +=
          fmt::format("    PerElement<Value<{}>, {}> held{};\n", element_type(id), run.size, id);
  }
  declare(fmt::format("\n  struct Row {{\n{}  }};\n", members));

  Code enter(*this);
  enter.line("Row row;");
  enter.carry(0);
  enter.line("return row;");
  function("Row enter(const At& at)", enter);
}

void Source::print_pass(int pass, std::string_view load_parameters,
                        std::string_view apply_parameters) {
  const std::vector<ValueId> results = body.results_of(pass);
  std::vector<ValueId> targets = body.operands_of(results);
  std::ranges::copy(body.results, std::back_inserter(targets));
  Code load(*this, pass);
  Code apply(*this, pass);
  std::string members;
  std::vector<std::string> names;
  // One pass leaves staged arithmetic on chip, and the later ones read it.
  std::vector<ValueId> to_keep;
  const std::vector<ValueId> needed = body.needed_for(targets, [&](ValueId id) {
    return body.per_row(id) || (staging.kept_in.contains(id) && staging.kept_in.at(id) < pass);
  });
  for (int count = 0; const auto& [id, first_pass] : staging.kept_in) {
    const int number = count++;
    if (!std::ranges::binary_search(needed, id)) continue;
    const bool known = first_pass < pass;
    const std::string type = fmt::format("<{}, pack_size>", device_type(kept_type(body, id)));
    names.push_back(fmt::format("kept_value{}(staged, {}, {}){}", type, staging.slots.at(id),
                                number, known ? ".get()" : ""));
    members += fmt::format("    {}{} v{};\n", known ? "Pack" : "KeptValue", type, id);
    known ? apply.know(id, fmt::format("in.v{}", id)) : to_keep.push_back(id);
  }
  const std::vector<ValueId> loaded = apply.first_loads(targets);
  load.load_for(loaded, true);
  for (const ValueId id : loaded) {
    names.push_back(fmt::format("v{}", id));
    members += fmt::format("    {} v{};\n", variable_type(id), id);
    apply.know(id, fmt::format("in.v{}", id));
  }
  load.line(fmt::format("return {{{}}};", fmt::join(names, ", ")));
  apply.load_for(targets);
  for (const ValueId id : to_keep) apply.keep(id);
  for (const ValueId id : results) {
    const Value& result = body.values[id];
    result.is<value::Store>()     ? apply.store(id)
    : result.is<value::Advance>() ? apply.assign("next", result.operands[0], result.operands[1])
                                  : apply.accumulate(id);
  }
  for (int i = 0; const ValueId id : body.results) {
    apply.element_line(
        fmt::format("results[element * {} + {}] = {};", body.results.size(), i++, apply.use(id)));
  }

  declare(fmt::format("\n  struct Loaded{} {{\n{}  }};\n", pass, members));
  function(fmt::format("Loaded{0} load(Pass<{0}>, const At& at{1})", pass, load_parameters), load);
  function(fmt::format("void apply(Pass<{0}>, const At& at, const Loaded{0}& in{1})", pass,
                       apply_parameters),
           apply);
}

void Source::alias_points() {
  alias("Index", device_type(packing.index));
  alias("At", "Point<Index, rank>");
}

void Source::nest(std::string_view type, std::string name, Source& inner) {
  inner.alias_points();
  constants_ += fmt::format("\n  struct alignas(8) {} {{\n", type);
  const std::string text =
      fmt::format("{}\n{}{}", inner.constants_, inner.arguments.declarations(), inner.members_);
  for (char before = '\n'; const char next : text) {
    if (std::exchange(before, next) == '\n' && next != '\n') constants_ += "  ";
    constants_ += next;
  }
  constants_ += "  };\n\n";
  arguments.nested(type, std::move(name), inner.arguments);
}

KernelCall Source::finish(std::string_view name, std::string_view run, int max_threads) {
  alias_points();
  return kernel_call(name, run, max_threads, resident_blocks, constants_, arguments, members_,
                     words_for(body));
}

KernelCall kernel_call(std::string_view name, std::string_view run, int max_threads,
                       int resident_blocks, std::string_view constants,
                       const KernelArguments& arguments, std::string_view members,
                       std::string_view words) {
  KernelCall call;
  arguments.fill(call);
  call.includes = fmt::format("#include \"{}.cuh\"\n", name);
  call.definition =
      fmt::format(R"(struct Body {{
{}
{}{}}};
static_assert(sizeof(Body) == {});
)",
                  constants, arguments.declarations(), members, call.arguments.size());
  // The hash tells apart kernels that do the same in other types, layouts or tiles.
  const std::string hash =
      stable_hash(fmt::format("{}{} {} {}", call.definition, run, max_threads, resident_blocks));
  call.entry = {fmt::format("warpfuse_{}{}_{}", name, words, hash.substr(hash.size() - 4)),
                fmt::format("wf::{}(arguments);", run), max_threads, resident_blocks};
  return call;
}

}  // namespace warpfuse
