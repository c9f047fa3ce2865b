// The files of a Hugging Face folder. Whatever is damaged throws, and names the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "common.hpp"

/// A file that holds a JSON object.
nlohmann::json read_json(const std::filesystem::path& file);

/// The tensors in model.safetensors, or in the shards that its index names. config.json may name
/// another such file.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  bool has(const std::string& name) const { return unread_.contains(name); }
  /// The narrowest type, up to float32, that holds all the matrices.
  wf::DType dtype() const;
  /// Fills a tensor of the same shape, on any device and of any type.
  void read(const std::string& name, const wf::Tensor& into);
  /// A tensor that is left over means that the checkpoint is of some other model.
  void require_all_read() const;

 private:
  struct Entry {
    std::filesystem::path file;
    wf::Spec spec;
    std::uint64_t offset = 0, bytes = 0;
  };
  using Entries = std::map<std::string, Entry>;
  static Entries read_header(const std::filesystem::path& file);

  Entries unread_;
};
