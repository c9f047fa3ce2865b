#include "checkpoint.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

namespace fs = std::filesystem;
using nlohmann::json;

namespace {

constexpr std::uint64_t max_header_bytes = 100'000'000;  // the format's own limit

void read_bytes(const fs::path& file, std::uint64_t offset, std::uint64_t count, void* into) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream.seekg(offset).read(static_cast<char*>(into), count)) {
    fail("{} cannot be read", file.string());
  }
}

std::string read_text(const fs::path& file, std::uint64_t offset, std::uint64_t count) {
  std::string text(count, '\0');
  read_bytes(file, offset, count, text.data());
  return text;
}

/// The size of a file that is really there.
std::uint64_t checked_size(const fs::path& file) {
  if (!fs::is_regular_file(file)) {
    fail("{} is {}", file.string(), fs::is_symlink(file) ? "a broken link" : "missing");
  }
  const std::uint64_t size = fs::file_size(file);
  if (read_text(file, 0, std::min<std::uint64_t>(size, 64))
          .starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer: run `git lfs pull`", file.string());
  }
  return size;
}

bool is_listed(const fs::path& file) { return fs::exists(fs::symlink_status(file)); }

/// The weights or their index: the file that config.json names, or else the usual one.
fs::path weights_in(const fs::path& folder) {
  const json named = read_json(folder / "config.json").value("transformers_weights", json());
  if (!named.is_null()) {
    const std::string name = named.is_string() ? named.get<std::string>() : "";
    const fs::path file = fs::path(name).lexically_normal();
    if ((!name.ends_with(".safetensors") && !name.ends_with(".safetensors.index.json")) ||
        file.is_absolute() || *file.begin() == "..") {
      fail("config.json: transformers_weights is {}, not a safetensors file or index in the folder",
           named.dump());
    }
    return folder / file;
  }
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (is_listed(folder / name)) return folder / name;
  }
  std::set<std::string> others;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const fs::path& file = entry.path();
    if (std::set<fs::path>{".bin", ".gguf", ".pth", ".safetensors"}.contains(file.extension())) {
      others.insert(file.filename());
    }
  }
  fail("{} has neither model.safetensors nor model.safetensors.index.json{}{}", folder.string(),
       others.empty() ? "" : ", only ", fmt::join(others, ", "));
}

}  // namespace

json read_json(const fs::path& file) try {
  json object = json::parse(read_text(file, 0, checked_size(file)));
  if (!object.is_object()) fail("{} holds no JSON object", file.string());
  return object;
} catch (const json::exception& error) {
  fail("{} is not valid JSON: {}", file.string(), error.what());
}

// A file is the header's length, the header, and then the tensors with no gaps.
Checkpoint::Entries Checkpoint::read_header(const fs::path& file) try {
  static const std::map<std::string, wf::DType> dtypes{
      {"F64", wf::float64}, {"F32", wf::float32}, {"F16", wf::float16}, {"BF16", wf::bfloat16}};
  const std::string path = file.string();
  const std::uint64_t size = checked_size(file);
  std::uint64_t length = 0;
  if (size < sizeof length) fail("{} is truncated: it has {} bytes", path, size);
  read_bytes(file, 0, sizeof length, &length);
  if (length > max_header_bytes) fail("{} has a bad header: its length is {}", path, length);
  const std::uint64_t start = sizeof length + length;
  if (start > size) fail("{} is truncated: it ends inside its header", path);

  Entries entries;
  std::multimap<std::uint64_t, std::string> by_offset;
  const json header = json::parse(read_text(file, sizeof length, length));
  for (const auto& [name, fields] : header.items()) {
    if (name == "__metadata__") continue;
    const std::string type = fields.at("dtype");
    if (!dtypes.contains(type)) {
      fail("{}: {} is of type {}; quantised weights are not supported", path, name, type);
    }
    const wf::Spec spec = wf::spec(fields.at("shape"), dtypes.at(type));
    const std::uint64_t bytes = wf::element_count(spec.shape) * wf::itemsize(spec.dtype);
    const auto [begin, end] = fields.at("data_offsets").get<std::array<std::uint64_t, 2>>();
    if (begin > end || end - begin != bytes) {
      fail("{}: {} has offsets {} to {}, but {} bytes", path, name, begin, end, bytes);
    }
    if (end > size - start) {
      fail("{} is truncated, or its offsets are out of range: {} ends at byte {} of {}", path, name,
           end, size - start);
    }
    entries[name] = {file, spec, start + begin, bytes};
    if (bytes > 0) by_offset.emplace(start + begin, name);
  }
  std::uint64_t next = start;
  for (const auto& [offset, name] : by_offset) {
    if (offset != next) fail("{}: the offsets of {} overlap others or leave a gap", path, name);
    next += entries[name].bytes;
  }
  if (next != size) fail("{} has {} bytes after its last tensor", path, size - next);
  return entries;
} catch (const json::exception& error) {
  fail("{} has a bad header: {}", file.string(), error.what());
} catch (const wf::Error& error) {
  fail("{} has a bad header: {}", file.string(), error.what());
}

Checkpoint::Checkpoint(const fs::path& folder) {
  if (is_listed(folder / "adapter_config.json")) {
    fail("{} holds an adapter (adapter_config.json): merge it first", folder.string());
  }
  const fs::path weights = weights_in(folder);
  if (weights.string().ends_with(".safetensors")) {
    unread_ = read_header(weights);
  } else {
    const json places = read_json(weights).value("weight_map", json());
    if (!places.is_object()) fail("{} has no weight_map", weights.string());
    std::map<std::string, Entries> shards;
    for (const auto& [name, place] : places.items()) {
      if (!place.is_string()) fail("{} names no file for {}", weights.string(), name);
      const std::string shard = place;
      if (!shards.contains(shard)) shards[shard] = read_header(folder / shard);
      if (!shards[shard].contains(name))
        fail("{} lacks {}, which the index puts there", shard, name);
      unread_[name] = shards[shard][name];
    }
  }
  // Old checkpoints store these, but they follow from config.json.
  std::erase_if(unread_, [](const auto& entry) { return entry.first.ends_with(".inv_freq"); });
}

wf::DType Checkpoint::dtype() const {
  std::set<wf::DType> types;
  for (const auto& [name, entry] : unread_) {
    if (entry.spec.shape.size() == 2) types.insert(entry.spec.dtype);
  }
  return types.size() == 1 && wf::is_narrow_float(*types.begin()) ? *types.begin() : wf::float32;
}

void Checkpoint::read(const std::string& name, const wf::Tensor& into) {
  const auto found = unread_.extract(name);
  if (!found) fail("the checkpoint lacks {}", name);
  const auto& [file, spec, offset, bytes] = found.mapped();
  if (spec.shape != into.shape()) {
    fail("{}: {} has shape {}, but config.json implies {}", file.string(), name, spec.shape,
         into.shape());
  }
  const wf::Tensor stored = wf::Tensor::empty(spec.shape, spec.dtype);
  read_bytes(file, offset, bytes, stored.data());
  into.copy_from(stored);
}

void Checkpoint::require_all_read() const {
  if (unread_.empty()) return;
  fail("the checkpoint holds {}, which the model in config.json has no use for",
       unread_.begin()->first);
}
