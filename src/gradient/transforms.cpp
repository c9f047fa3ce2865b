#include "gradient/transforms.hpp"

#include <fmt/ranges.h>

#include "gradient/chain_fusion.hpp"
#include "gradient/custom.hpp"
#include "gradient/reverse.hpp"
#include "graph/plain.hpp"
#include "math/loops.hpp"
#include "support.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

/// One for each of `values`, and of its shape.
void require_matching(std::string_view operation, std::string_view what, const Exprs& given,
                      const Exprs& values) {
  if (given.size() != values.size()) {
    fail("{}: there are {} {}s, not {}", operation, given.size(), what, values.size());
  }
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].shape() == values[i].shape()) continue;
    fail("{}: {} {} has shape {}, not {}", operation, what, i, given[i].shape(), values[i].shape());
  }
}

/// Gives each the node that `change` has for it.
void change_nodes(std::initializer_list<Exprs*> lists,
                  const std::function<Nodes(const Nodes&)>& change) {
  Nodes nodes;
  for (const Exprs* list : lists) std::ranges::copy(nodes_of(*list), std::back_inserter(nodes));
  nodes = change(nodes);
  for (auto next = nodes.begin(); Exprs* list : lists) {
    for (Expr& x : *list) {
      if (*next != x.raw_node()) x = Expr(*next);
      ++next;
    }
  }
}

/// A function's values, as they are differentiated.
struct TracedValues {
  Exprs variables, values;

  TracedValues(std::string_view operation, const std::function<Exprs(const Exprs&)>& function,
               const Exprs& primals, Exprs& aux) {
    for (const Expr& x : primals) {
      if (!is_float(x.dtype())) {
        fail("{}: only floats have gradients, not {}{}", operation, name(x.dtype()), x.shape());
      }
      variables.push_back(variable(x));
    }
    values = function(variables);
    change_nodes({&values, &aux}, [&](const Nodes& all) {
      return with_active_chains_fused(all, set_of(variables));
    });
  }

  Exprs pulled_back(const Exprs& cotangents, LoopTwins* twins = nullptr) const {
    require_matching("vjp", "cotangent", cotangents, values);
    Exprs found;
    for (const Gradient& gradient : gradients(values, cotangents, variables, {.twins = twins})) {
      const Expr& x = variables[found.size()];
      found.push_back(as_cotangent(x, gradient.value_or(zeros_like(x))));
    }
    return found;
  }
};

}  // namespace

Vjp checked_vjp(std::string_view operation, const std::function<Exprs(const Exprs&)>& function,
                const Exprs& primals, Exprs& aux) {
  const TracedValues traced(operation, function, primals, aux);
  return {traced.values,
          [traced](const Exprs& cotangents) { return traced.pulled_back(cotangents); }};
}

Vjp vjp(const std::function<Exprs(const Exprs&)>& function, const Exprs& primals) {
  Exprs aux;
  return checked_vjp("vjp", function, primals, aux);
}

std::pair<Expr, Exprs> detail::value_and_gradients(
    const std::function<Expr(const Exprs&)>& function, const Exprs& primals) {
  Exprs aux;
  return checked_gradients(function, primals, aux);
}

std::pair<Expr, Exprs> checked_gradients(const std::function<Expr(const Exprs&)>& function,
                                         const Exprs& primals, Exprs& aux) {
  TracedValues traced("grad", [&](const Exprs& x) { return Exprs{function(x)}; }, primals, aux);
  const Expr& value = traced.values[0];
  if (value.ndim() != 0 || !is_float(value.dtype())) {
    fail("grad: the function must give one float with no axes, not {}{}", name(value.dtype()),
         value.shape());
  }
  LoopTwins twins;
  Exprs found = traced.pulled_back({1.0}, &twins);
  change_nodes({&found, &traced.values, &aux}, [&](const Nodes& all) {
    return with_twins(all, found.size(), twins, set_of(traced.variables));
  });
  return {traced.values[0], found};
}

std::function<Exprs(const Exprs&)> custom_vjp(std::function<CustomForward(const Exprs&)> forward,
                                              CustomBackward backward) {
  return [forward = std::move(forward), backward = std::move(backward)](const Exprs& given) {
    Exprs arguments;
    for (const Expr& x : given) arguments.push_back(is_float(x.dtype()) ? variable(x) : x);
    const CustomForward traced = forward(arguments);
    for (const Expr& x : closed_over(traced.values, arguments)) arguments.push_back(x);
    return with_rule(traced, arguments, [&](const Exprs& residuals, const Exprs& cotangents) {
      if (!backward) return Exprs();
      Exprs flows = backward(residuals, cotangents);
      require_matching("custom_vjp", "gradient", flows, given);
      return flows;
    });
  };
}

std::function<Exprs(const Exprs&)> checkpoint(std::function<Exprs(const Exprs&)> function) {
  return [function = std::move(function)](Exprs arguments) {
    // A loop of one step, whose gradient takes that step again.
    TracedStep step;
    Nodes streams;
    for (Expr& x : arguments) {
      if (x.is_weak() || is_plain(*x.node()) || x.size() == 0) continue;  // each keeps its typing
      streams.push_back(reshape(x, stacked(x.shape(), 1)).node());
      x = Expr(step.rows.emplace_back(stand_in(x.shape(), x.dtype())));
    }
    Exprs values = function(arguments);
    for (const Expr& y : values) {
      if (!y.is_weak()) step.outputs.push_back(y.node());
    }
    const Nodes records = step.run({}, streams, {1});
    for (auto record = records.begin(); Expr& y : values) {
      if (!y.is_weak()) y = reshape(Expr(with_typing(*record++, typing_of(y))), y.shape());
    }
    return values;
  };
}

}  // namespace warpfuse
