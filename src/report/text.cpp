// A report as a table.
#include "report/text.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <ostream>
#include <set>

namespace warpfuse {
namespace {

constexpr std::string_view table_row =
    "{:>4}  {:<9} {:>9}  {:<7} {:>12} {:>6} {:>8} {:>11} {:>10} {:>7} {:>5}\n";

/// A line under a step's row, broken at spaces to the table's width.
std::string remark(std::string_view kind, std::string_view text) {
  constexpr std::size_t width = 96;
  std::string lines;
  for (; !text.empty(); kind = "") {
    const std::string_view line =
        text.substr(0, text.size() > width ? text.rfind(' ', width) : width);
    lines += fmt::format("      {:<6} {}\n", kind, line);
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return lines;
}

std::string at_lines(const Origin& place, std::string_view lines) {
  if (place.file.empty()) return place.module;
  return fmt::format("{}{}{}:{}", place.module, place.module.empty() ? "" : " at ", place.file,
                     lines);
}

/// "bfloat16[8, 64] x2, float32[64]".
std::string listed(const std::vector<Spec>& arrays) {
  std::vector<std::string> names;
  names.reserve(arrays.size());
  for (const auto& [shape, dtype] : arrays)
    names.push_back(fmt::format("{}{}", name(dtype), shape));
  return summary(names);
}

/// "layers.0.norm at model.py:61, 62; layers.0 at model.py:240".
std::string listed(const std::vector<Origin>& origins) {
  constexpr std::size_t max_places = 6;
  std::vector<std::pair<Origin, std::set<int>>> places;  // the lines of each module and file
  for (const Origin& origin : origins) {
    const Origin place{origin.module, std::filesystem::path(origin.file).filename()};
    auto found = std::ranges::find(places, place, [](const auto& each) { return each.first; });
    if (found == places.end()) found = places.insert(found, {place, {}});
    found->second.insert(origin.line);
  }
  std::vector<std::string> texts;
  texts.reserve(places.size());
  for (const auto& [place, lines] : places) {
    texts.push_back(at_lines(place, fmt::to_string(fmt::join(lines, ", "))));
  }
  if (texts.size() > max_places) {
    texts.resize(max_places);
    texts.back() = fmt::format("and {} more", places.size() - max_places + 1);
  }
  return fmt::to_string(fmt::join(texts, "; "));
}

std::string heading_of(const Report& report) {
  const std::size_t count = report.steps.size();
  std::string text =
      fmt::format("{} ({}): {} step{}, {} of workspace", report.target, report.architecture, count,
                  count == 1 ? "" : "s", scaled(report.workspace_bytes, "B"));
  if (count == 0) return text + "\n";
  text += fmt::format("; {} {}\n",
                      report.measured ? "measured:" : "predicted:", scaled(report.seconds(), "s"));
  text += to_string(report.ceilings) + "\n";
  if (report.made_up_inputs)
    text += "specs were filled with normal floats, zero integers and true bools\n";
  return text + fmt::format(table_row, "step", "family", report.measured ? "time" : "predicted",
                            "bound", "rate", "share", "bytes", "flops", "occupancy", "waves",
                            "idle");
}

std::string rows_of(const StepReport& step, std::size_t number) {
  const bool is_kernel = !step.source.empty();
  const auto of_kernel = [&](std::string text) { return is_kernel ? std::move(text) : "-"; };
  const std::string rate = step.bound == "memory" ? scaled(step.bytes / step.seconds, "B/s")
                                                  : scaled(step.flops / step.seconds, "FLOP/s");
  std::string text =
      fmt::format(table_row, number, step.family, scaled(step.seconds, "s"), step.bound,
                  step.share ? rate : "-", percent(step.share), scaled(step.bytes, "B"),
                  scaled(step.flops, "FLOP"), of_kernel(percent(step.occupancy)),
                  of_kernel(std::to_string(step.waves)), of_kernel(percent(step.idle)));
  text += remark("fused:", summary(step.operations)) + remark("from:", listed(step.origins));
  text += remark("in:", listed(step.reads)) + remark("out:", listed(step.writes));
  text += remark("ended:", step.reason);
  if (step.bound == "link") {
    text += remark(
        "sends:",
        fmt::format(
            "{}, in {}{} over InfiniBand (predicted)", scaled(step.sent_bytes, "B"),
            step.nvlink_seconds ? scaled(*step.nvlink_seconds, "s") + " over NVLink or " : "",
            scaled(step.infiniband_seconds, "s")));
  }
  if (step.runs > 1) text += remark("runs:", fmt::format("{} times", step.runs));
  if (step.time_steps > 1) {
    text += remark("time:", fmt::format("{} steps in each pass over memory", step.time_steps));
  }
  if (!step.precision.empty()) {
    text +=
        remark("type:", step.precision + (step.skipped ? "; the guard skips this product" : ""));
  }
  if (is_kernel) {
    text += remark("name:", step.kernel);
    text +=
        remark("grid:",
               fmt::format("{} x {} threads{}, with {} registers each and {} of shared memory",
                           step.blocks, step.threads,
                           step.cluster > 1 ? fmt::format(" in clusters of {}", step.cluster) : "",
                           step.registers, scaled(step.shared_bytes, "B")));
  }
  for (const std::string& hint : step.hints) text += remark("hint:", hint);
  return text;
}

}  // namespace

std::string scaled(double value, std::string_view unit) {
  constexpr std::array prefixes = {"n", "µ", "m", "", "k", "M", "G", "T", "P", "E"};
  std::size_t prefix = 3;
  for (; value >= 999.5 && prefix + 1 < prefixes.size(); ++prefix) value /= 1000;
  for (; value > 0 && value < 0.9995 && prefix > 0; --prefix) value *= 1000;
  return fmt::format("{:.3g} {}{}", value, prefixes.at(prefix), unit);
}

std::string percent(std::optional<double> share) {
  if (!share) return "-";
  if (*share > 0 && *share < 0.01) return "<1%";
  return *share > 0.99 && *share < 1 ? ">99%" : fmt::format("{:.0f}%", 100 * *share);
}

std::string summary(const std::vector<std::string>& operations) {
  std::vector<std::string> names;
  for (const std::string& operation : operations) {
    if (std::ranges::find(names, operation) == names.end()) names.push_back(operation);
  }
  for (std::string& name : names) {
    if (const auto uses = std::ranges::count(operations, name); uses > 1) {
      name += fmt::format(" x{}", uses);
    }
  }
  return fmt::to_string(fmt::join(names, ", "));
}

std::string escaped(std::string_view text) {
  std::string markup;
  for (const char c : text) {
    if (c == '<' || c == '>' || c == '&') {
      markup += fmt::format("&#{};", int{c});
    } else {
      markup += static_cast<unsigned char>(c) < ' ' && c != '\n'
                    ? ' '
                    : c;  // XML has no control characters
    }
  }
  return markup;
}

std::string to_string(const Origin& origin) {
  return at_lines(origin, std::to_string(origin.line));
}

std::string to_string(const Ceilings& most) {
  return fmt::format("{} ceilings: memory {}, tensor {}, float32 {}, float64 {}", most.origin,
                     scaled(most.bytes, "B/s"), scaled(most.tensor_flops, "FLOP/s"),
                     scaled(most.float32_flops, "FLOP/s"), scaled(most.float64_flops, "FLOP/s"));
}

std::string to_string(const Report& report) {
  std::string text = heading_of(report);
  for (std::size_t i = 0; i < report.steps.size(); ++i) text += rows_of(report.steps[i], i);
  if (!report.backward) return text;
  text += "kept for the backward pass:\n";
  for (const auto& [what, spec, bytes] : report.kept) {
    text += fmt::format("      {}: {}{}{}\n", what, name(spec.dtype), spec.shape,
                        bytes > 0 ? ", " + scaled(bytes, "B") : "");
  }
  return text + "backward pass on " + to_string(*report.backward);
}

std::ostream& operator<<(std::ostream& stream, const Report& report) {
  return stream << to_string(report);
}

}  // namespace warpfuse
