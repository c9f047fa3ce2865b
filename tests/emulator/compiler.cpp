#include "emulator/compiler.hpp"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <map>
#include <sstream>

#include "support.hpp"

namespace warpfuse::emulator {
namespace {

namespace fs = std::filesystem;

constexpr const char* compile_flags =
    "-std=c++20 -Og -gdwarf-4 -g1 -w -pipe -nostdinc -fPIC -fvisibility=hidden -fno-exceptions "
    "-fno-rtti -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fwrapv -march=native "
    "-ftrivial-auto-var-init=pattern -fsanitize=integer-divide-by-zero,shift-exponent "
    "-fmax-errors=3";
constexpr const char* link_flags = "-shared -nostdlib -fuse-ld=gold -lm -lgcc";

std::string hash(const std::string& text) {
  return fmt::format("{:016x}", std::hash<std::string>{}(text));
}

std::string for_shell(const fs::path& path) {
  std::string quoted = "'";
  for (const char c : path.string()) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

/// Returns what the command printed, or throws it.
std::string run(const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor): paths come quoted, and flags are shell words
  FILE* pipe = popen(fmt::format("exec {} 2>&1", command).c_str(), "re");
  if (pipe == nullptr) fail("cannot start {}", command);
  std::string output;
  for (int c = 0; (c = std::fgetc(pipe)) != EOF;) output += static_cast<char>(c);
  if (pclose(pipe) != 0) fail("this command failed: {}\n{}", command, output);
  return output;
}

/// Unless the file exists, has `make` write a draft, which then takes its name in one step.
template <class Make>
void ensure(const fs::path& path, Make make) {
  if (fs::exists(path)) return;
  const fs::path draft = fmt::format("{}.{}", path.string(), gettid());
  make(draft);
  fs::rename(draft, path);
}

void ensure_text(const fs::path& path, const std::string& text) {
  ensure(path, [&](const fs::path& draft) {
    if (!(std::ofstream(draft) << text << std::flush)) fail("cannot write {}", draft.string());
  });
}

/// The library's device headers, with the emulator's own laid over them.
std::map<std::string, std::string> all_headers() {
  std::map<std::string, std::string> headers;
  for (const auto layer : {device_headers(), host_headers()}) {
    for (const DeviceHeader& header : layer) headers[header.name] = header.text;
  }
  return headers;
}

}  // namespace

Compiler::Compiler(const fs::path& cache, const std::string& flags)
    : command_(fmt::format("g++ {} {}", compile_flags, flags)) {
  const auto headers = all_headers();
  folder_ = fs::absolute(cache) / hash(fmt::format("{} {} {}", command_, link_flags, headers));
  fs::create_directories(folder_);
  for (const auto& [name, text] : headers) ensure_text(folder_ / name, text);
}

HostKernel Compiler::compile(const KernelCall& call) const {
  const fs::path source = folder_ / (hash(call.source()) + ".cpp");
  const fs::path library = fs::path(source).replace_extension("so");
  ensure_text(source, call.source());
  ensure(library, [&](const fs::path& draft) {
    run(fmt::format("{} {} -o {} {}", command_, for_shell(source), for_shell(draft), link_flags));
  });
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* entry = handle != nullptr ? dlsym(handle, call.entry.name.c_str()) : nullptr;
  if (entry == nullptr) fail("cannot load the kernel {}: {}", call.entry.name, dlerror());
  return {static_cast<const Entry*>(entry), source};
}

std::string HostKernel::describe(std::span<void* const> stack) const {
  Dl_info library{};
  dladdr(entry, &library);
  std::string offsets;
  for (void* address : stack) {
    Dl_info found{};
    if (dladdr(address, &found) == 0 || found.dli_fbase != library.dli_fbase) continue;
    // A return address lies just past its call.
    const auto offset = static_cast<char*>(address) - static_cast<char*>(library.dli_fbase) - 1;
    offsets += fmt::format(" {:#x}", offset);
  }
  if (offsets.empty()) return "";
  std::istringstream places(
      run(fmt::format("addr2line -is -e {}{}", for_shell(library.dli_fname), offsets)));
  std::string lines;
  for (std::string place; std::getline(places, place);) {
    lines += "\n  at " + place.substr(0, place.find(' '));
  }
  return lines;
}

}  // namespace warpfuse::emulator
