// A graph cut in two, for a backward pass that runs later than its forward pass.
#pragma once

#include <map>

#include "graph/node.hpp"
#include "warpfuse/report.hpp"

namespace warpfuse {

/// The backward pass keeps inputs, outputs, products, reductions and whatever else the forward
/// pass stores anyway, and recomputes the rest. Both halves can be differentiated again.
class Split {
 public:
  /// `wanted` says which inputs need gradients.
  Split(const Graph& traced, const std::vector<bool>& wanted);

  /// Its outputs are the graph's, and then the other values that are kept.
  Graph forward;
  /// Which of those outputs a gradient can flow back from.
  std::vector<bool> differentiable;
  /// What the backward pass takes first: places among `forward`'s inputs and then its outputs.
  std::vector<int> saved;
  std::vector<KeptValue> kept;  // a description of each

  /// It also takes a cotangent for each output that is `given`. It gives a gradient for each input
  /// that they reach, and lists those in `reached`.
  Graph backward(const std::vector<bool>& given, std::vector<int>& reached) const;

 private:
  /// Each use of a log-sum-exp may have a node of its own.
  using Key = std::pair<const Node*, int>;
  static Key key_of(const Node& node);

  Nodes flows(const std::vector<bool>& given, Graph& backward, std::vector<int>& reached) const;
  /// Returns whether that took another output.
  bool keep(const NodePtr& node);

  std::ptrdiff_t own_outputs_;
  NodeSet inputs_;
  /// An empty array leaves no trace of what it came from. If there is one, these are all the wanted
  /// inputs, and those that nothing reaches get zeros.
  std::vector<int> zeroed_;
  Nodes variables_;            // the inputs that are wanted and used
  std::map<Key, int> places_;  // in `saved`
  NodeSet rounded_;            // by the forward pass
};

}  // namespace warpfuse
