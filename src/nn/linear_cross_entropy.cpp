// A language model's last product and its loss, a chunk of tokens at a time.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "gradient/custom.hpp"
#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"
#include "warpfuse/nn.hpp"

namespace warpfuse::nn {
namespace {

constexpr std::string_view loss_name = "linear_cross_entropy";
constexpr std::int64_t default_chunk_logits = 1 << 29;

/// Equal chunks, of whole tiles unless the user asks for less.
std::int64_t chunk_tokens(std::int64_t tokens, std::int64_t classes,
                          std::optional<std::int64_t> asked) {
  const std::int64_t most = std::min(
      asked.value_or(std::max<std::int64_t>(default_chunk_logits / classes / 128, 1) * 128),
      tokens);
  if (const std::int64_t count = ceil_div(tokens, most); count > max_chunks) {
    fail("{}: with a chunk_size of {} there are {} chunks, and the limit is {}; pass a larger one",
         loss_name, most, count, max_chunks);
  }
  return std::min(round_up(ceil_div(tokens, ceil_div(tokens, most)), 128), most);
}

/// Each chunk is traced once. Its gradients are taken from that graph, or from a copy of it.
class ChunkedLoss {
 public:
  /// `x` is [tokens, width].
  ChunkedLoss(const Expr& x, const Expr& weight, const Expr& target,
              const LinearCrossEntropyOptions& options)
      : arguments{variable(x), variable(weight)},
        step_(chunk_tokens(target.size(), weight.shape()[0], options.chunk_size)) {
    Exprs results, own{arguments[1]};
    for (std::int64_t first = 0; first < target.size(); first += step_) {
      const Expr rows = variable(rows_of(arguments[0], first));
      const Expr product = widened(matmul(rows, arguments[1].mT()));
      const Expr logits = options.logits ? widened(options.logits(product)) : product;
      if (logits.shape() != product.shape()) {
        fail("{}: the function turns logits of shape {} into {}", loss_name, product.shape(),
             logits.shape());
      }
      chunks_.push_back(
          {rows,
           {losses_of(logits, rows_of(target, first), options.ignore_index), logsumexp(logits)}});
      results.push_back(logits);
      own.push_back(rows);
    }
    for (const Expr& value : closed_over(results, own)) arguments.push_back(value);
  }

  /// x, the weight, and what the user's function closes over.
  Exprs arguments;

  /// Each token's loss (0) or log-sum-exp (1).
  Expr result(int which) const {
    Exprs parts;
    for (const TokenChunk& chunk : chunks_) parts.push_back(chunk.results[which]);
    return concat(parts);
  }

  /// The gradients of the arguments, from the cotangents of the first so many results. Those that
  /// are sums over the chunks are wide.
  Exprs pull_back(const Exprs& cotangents, bool recomputes) {
    Exprs variables = arguments;
    std::vector<Gradient> totals(arguments.size());
    Exprs dx;
    for (TokenChunk& chunk : chunks_) {
      TokenChunk used = recomputes ? copy_of(chunk) : chunk;
      variables[0] = used.rows;
      used.results.erase(used.results.begin() + std::ssize(cotangents), used.results.end());
      Exprs flows;
      for (const Expr& all : cotangents) flows.push_back(rows_of(all, std::ssize(dx) * step_));
      const std::vector<Gradient> shares = gradients(used.results, flows, variables);
      if (!recomputes) chunk.results[0] = in_turn(chunk.results[0]);
      dx.push_back(in_turn(shares[0].value_or(zeros_like(used.rows))));
      for (std::size_t i = 1; i < totals.size(); ++i) {
        if (!shares[i]) continue;
        totals[i] = in_turn(totals[i] ? *totals[i] + widened(*shares[i]) : widened(*shares[i]));
      }
    }
    Exprs found{concat(dx)};
    for (std::size_t i = 1; i < totals.size(); ++i) {
      found.push_back(totals[i].value_or(widened(zeros_like(arguments[i]))));
    }
    return found;
  }

 private:
  struct TokenChunk {
    Expr rows;
    Exprs results;
  };

  /// The target's logit is summed out of its row, so that no kernel reads a logit out of its turn,
  /// and the logits' gradient can take their place in memory.
  static Expr losses_of(const Expr& logits, const Expr& target, std::int64_t ignore_index) {
    const Expr counts = converted(target, int64) != ignore_index;
    const Expr terms =
        only_picked(logits, where(counts, converted(target, int64), 0).node(), OutOfRange::strict);
    return where(counts, logsumexp(logits) - sum(terms, -1), 0);
  }

  Expr rows_of(const Expr& x, std::int64_t first) const { return x[Slice{first, first + step_}]; }
  Expr in_turn(const Expr& x) const { return chunks_.size() > 1 ? materialized(x) : x; }

  /// From a copy of its rows, so that the planner does not keep the first logits for it instead.
  TokenChunk copy_of(const TokenChunk& chunk) const {
    const Expr rows = variable(in_turn(chunk.rows));
    NodeSet ends = set_of(arguments);
    ends.insert(chunk.rows.raw_node().get());
    const Nodes roots = nodes_of(chunk.results);
    const Nodes copies = transform(
        roots, topological_order(roots, [&](const Node& node) { return ends.contains(&node); }),
        [&](const Node&, const NodePtr& node) {
          return node == chunk.rows.raw_node() ? rows.node() : node;
        });
    return {rows, Exprs(copies.begin(), copies.end())};
  }

  std::int64_t step_;
  std::vector<TokenChunk> chunks_;
};

void check_loss(const Expr& x, const Expr& weight, const Expr& target,
                const LinearCrossEntropyOptions& options) {
  require_reduction(loss_name, options.reduction);
  require_integers(loss_name, "the target", target);
  if (x.ndim() == 0 || weight.ndim() != 2 || weight.shape()[0] == 0 ||
      x.shape().back() != weight.shape()[1] ||
      Shape(x.shape().begin(), x.shape().end() - 1) != target.shape()) {
    fail(
        "{}: x {}, the weight {} and the target {} must be [..., width], [classes, width] and "
        "[...]",
        loss_name, x.shape(), weight.shape(), target.shape());
  }
  if (options.chunk_size && *options.chunk_size < 1) {
    fail("{}: the chunk size {} is not positive", loss_name, *options.chunk_size);
  }
}

Exprs chunked_loss(const Expr& x, const Expr& weight, const Expr& target,
                   const LinearCrossEntropyOptions& options, bool with_lse) {
  check_loss(x, weight, target, options);
  const Expr rows = autocast(reshape(x, {target.size(), weight.shape()[1]}));
  const Expr classes = autocast(weight);
  const DType dtype = float_type(result_type({rows, classes}));
  const bool each = options.reduction == "none";
  Exprs results(2, zeros({0}, compute_type(dtype)));
  if (target.size() > 0) {
    ChunkedLoss chunks(converted(rows, dtype), converted(classes, dtype),
                       reshape(target, {target.size()}), options);
    // Without their factor, float16 gradients could overflow.
    if (each || with_lse || dtype == float16) {
      results = with_rule({{chunks.result(0), chunks.result(1)}}, chunks.arguments,
                          [&](const Exprs&, Exprs cotangents) {
                            if (!with_lse) cotangents.pop_back();
                            return chunks.pull_back(cotangents, true);
                          });
    } else {
      // A sum's cotangent is one number, so the gradients can be made, but for that factor, while
      // the logits are at hand. That saves one product in four.
      const Exprs unscaled = chunks.pull_back({ones({target.size()}, compute_type(dtype))}, false);
      results = with_rule({{sum(chunks.result(0))}, unscaled}, chunks.arguments,
                          [](Exprs flows, const Exprs& factor) {
                            for (Expr& flow : flows) flow *= factor[0];
                            return flows;
                          });
    }
  }
  results[0] = each ? reshape(results[0], target.shape()) : sum(results[0]);
  if (options.reduction == "mean") {
    // With no target, the mean is NaN, but its gradients are zero.
    const Expr count = sum(target != options.ignore_index);
    results[0] = where(count == 0, NAN, results[0] / maximum(count, 1));
  }
  if (with_lse) results[1] = reshape(results[1], target.shape());
  return results;
}

}  // namespace

Expr linear_cross_entropy(const Expr& x, const Expr& weight, const Expr& target,
                          const LinearCrossEntropyOptions& options) {
  return chunked_loss(x, weight, target, options, false)[0];
}

std::pair<Expr, Expr> linear_cross_entropy_with_lse(const Expr& x, const Expr& weight,
                                                    const Expr& target,
                                                    const LinearCrossEntropyOptions& options) {
  const Exprs results = chunked_loss(x, weight, target, options, true);
  return {results[0], results[1]};
}

}  // namespace warpfuse::nn
