#include "gradient/twins.hpp"

#include <algorithm>

namespace warpfuse {

Nodes with_twins(const Nodes& roots, std::size_t gradients, const LoopTwins& twins,
                 const NodeSet& variables) {
  if (twins.empty()) return roots;
  const auto is_end = [&](const Node& node) { return variables.contains(&node); };
  const Nodes order = topological_order(roots, is_end);
  const Nodes needed = topological_order(
      {roots.begin(), roots.begin() + static_cast<std::ptrdiff_t>(gradients)}, is_end);
  Replacements replacements;
  for (const LoopTwin& twin : twins) {
    // Records would be written even if the caller drops the values.
    const bool has_records = std::ssize(twin.results) > twin.loop->as<kind::Loop>()->states;
    if (has_records && std::ranges::count(needed, twin.loop) == 0) continue;
    Nodes results = order;
    std::erase_if(results, [&](const NodePtr& node) {
      return !node->is<kind::Result>() || node->operands[0] != twin.loop;
    });
    const auto is_fixed = [](const NodePtr& node) { return node->typing == Typing::fixed; };
    if (results.empty() || !std::ranges::all_of(results, is_fixed)) continue;
    for (const NodePtr& result : results)
      replacements[result.get()] = twin.results[result->as<kind::Result>()->index];
    for (const auto& [own, shared] : twin.checkpoints) replacements[own.get()] = shared;
  }
  return replaced(roots, replacements, variables);
}

}  // namespace warpfuse
