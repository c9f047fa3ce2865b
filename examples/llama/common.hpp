#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>
#include <warpfuse/warpfuse.hpp>

namespace wf = warpfuse;

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw std::runtime_error(fmt::format(format, std::forward<Args>(args)...));
}
