#include "cuda/kernel_file.hpp"

#include <cerrno>
#include <fstream>
#include <locale>
#include <random>
#include <sstream>
#include <system_error>

#include "support.hpp"

namespace warpfuse::cuda {
namespace {

namespace fs = std::filesystem;

std::string first_line(std::string_view rest) {
  return fmt::format("warpfuse kernel {} {}\n", kernel_format, stable_hash(rest));
}

}  // namespace

std::string KernelFile::encode() const {
  const auto [compiler_version, registers, spill_bytes, shared_bytes] = cubin.facts;
  const std::string rest =
      fmt::format("{} {} {} {} {} {}\n{}{}", release, compiler_version, registers, spill_bytes,
                  shared_bytes, key.size(), key, cubin.code);
  return first_line(rest) + rest;
}

std::optional<KernelFile> KernelFile::read(const fs::path& path) {
  const std::string bytes = read_file(path).value_or("");
  const std::string_view rest = std::string_view(bytes).substr(bytes.find('\n') + 1);
  if (!bytes.starts_with(first_line(rest))) return std::nullopt;

  const std::size_t key_start = rest.find('\n') + 1;
  std::istringstream line(std::string(rest.substr(0, key_start)));
  line.imbue(std::locale::classic());
  KernelFile file;
  auto& [compiler_version, registers, spill_bytes, shared_bytes] = file.cubin.facts;
  std::size_t key_size = 0;
  line >> file.release >> compiler_version >> registers >> spill_bytes >> shared_bytes >> key_size;
  if (!line || key_size >= rest.size() - key_start) return std::nullopt;
  file.key = rest.substr(key_start, key_size);
  file.cubin.code = rest.substr(key_start + key_size);
  return file;
}

std::optional<std::string> read_file(const fs::path& path) {
  constexpr std::uintmax_t max_bytes = 1 << 30;  // far more than any kernel has
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (error || size > max_bytes) return std::nullopt;
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes))) return {};
  return bytes;
}

void write_file(const fs::path& path, std::string_view bytes) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) fail("cannot make the folder {}: {}", path.parent_path().string(), error.message());

  // Renaming is atomic. What a killed writer leaves behind has the same extension, and so the
  // cache trims it in time.
  std::random_device random;
  const fs::path partial = path.parent_path() / fmt::format("partial-{:08x}{:08x}{}", random(),
                                                            random(), path.extension().string());
  std::ofstream file(partial, std::ios::binary);
  if (file << bytes) file.close();
  if (file) {
    fs::rename(partial, path, error);
    if (!error) return;
  }
  const std::string reason = file ? error.message() : std::generic_category().message(errno);
  fs::remove(partial, error);
  fail("cannot write {}: {}", path.string(), reason);
}

}  // namespace warpfuse::cuda
