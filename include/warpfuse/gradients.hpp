// Gradients, as in JAX. Each turns a function of Exprs into another, so it is used inside `jit`,
// where the backward pass is planned and fused like any other code. They nest.
#pragma once

#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#include "warpfuse/expr.hpp"

namespace warpfuse {

using Exprs = std::vector<Expr>;

struct Vjp {
  Exprs values;
  /// From a cotangent for each value, to the gradient of each primal.
  std::function<Exprs(const Exprs& cotangents)> pullback;
};

/// Calls `function` on `primals`, which are floats.
Vjp vjp(const std::function<Exprs(const Exprs&)>& function, const Exprs& primals);

struct CustomForward {
  Exprs values;
  Exprs residuals;  // what the backward pass keeps
};

/// From the residuals and a cotangent for each value, to a gradient for each argument.
using CustomBackward = std::function<Exprs(const Exprs& residuals, const Exprs& cotangents)>;

/// The function that gives `forward`'s values, and whose gradients come from `backward`. Both are
/// traced at each call. With no `backward`, asking for a gradient throws.
std::function<Exprs(const Exprs&)> custom_vjp(std::function<CustomForward(const Exprs&)> forward,
                                              CustomBackward backward);

/// The same function, whose backward pass keeps only its arguments, and makes the rest again.
std::function<Exprs(const Exprs&)> checkpoint(std::function<Exprs(const Exprs&)> function);

namespace detail {

/// The gradients of a function that gives one float.
std::pair<Expr, Exprs> value_and_gradients(const std::function<Expr(const Exprs&)>& function,
                                           const Exprs& primals);

inline void list_primals(Exprs& flat, const Expr& x) { flat.push_back(x); }
inline void list_primals(Exprs& flat, const Exprs& x) {
  flat.insert(flat.end(), x.begin(), x.end());
}

/// Takes the next of some Exprs, in the form of `like`.
inline Expr take_like(const Expr*& next, const Expr& /*like*/) { return *next++; }
inline Exprs take_like(const Expr*& next, const Exprs& like) {
  next += like.size();
  return {next - like.size(), next};
}

}  // namespace detail

/// The function that gives `function`'s value, which is one float, and its gradient with respect to
/// argument `first`: an Expr or a vector of them. With `more`, the gradients are a tuple.
template <std::size_t first = 0, std::size_t... more, class Function>
auto value_and_grad(Function function) {
  return [function](const auto&... args) {
    std::tuple given{args...};
    Exprs primals;
    detail::list_primals(primals, std::get<first>(given));
    (detail::list_primals(primals, std::get<more>(given)), ...);
    const auto regrouped = [&](const Exprs& flat) {
      const Expr* next = flat.data();
      // Braces evaluate from left to right.
      return std::tuple{detail::take_like(next, std::get<first>(given)),
                        detail::take_like(next, std::get<more>(given))...};
    };
    const auto [value, gradients] = detail::value_and_gradients(
        [&](const Exprs& variables) -> Expr {
          std::tie(std::get<first>(given), std::get<more>(given)...) = regrouped(variables);
          return std::apply(function, given);
        },
        primals);
    if constexpr (sizeof...(more) == 0) {
      return std::pair(value, std::get<0>(regrouped(gradients)));
    } else {
      return std::pair(value, regrouped(gradients));
    }
  };
}

/// The same without the value.
template <std::size_t... argnums, class Function>
auto grad(Function function) {
  return [both = value_and_grad<argnums...>(function)](const auto&... args) {
    return both(args...).second;
  };
}

}  // namespace warpfuse
