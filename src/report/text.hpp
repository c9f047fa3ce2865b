// How reports spell things.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "warpfuse/report.hpp"

namespace warpfuse {

/// Three figures and a decimal prefix: "1.54 MB".
std::string scaled(double value, std::string_view unit);
/// "93%", or a dash for none.
std::string percent(std::optional<double> share);
/// Each name once, in order of first use: "multiply x3, add".
std::string summary(const std::vector<std::string>& operations);
/// As the content of an XML or HTML element.
std::string escaped(std::string_view text);

std::string to_string(const Origin& origin);
std::string to_string(const Ceilings& most);

}  // namespace warpfuse
