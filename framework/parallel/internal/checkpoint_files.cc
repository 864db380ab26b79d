#include "lockstep/parallel/internal/checkpoint_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <random>
#include <string_view>
#include <utility>

#include "ATen/ATen.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "lockstep/internal/base/checked_file.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/parallel/internal/tensor_conversions.h"
#include "torch/csrc/jit/serialization/pickle.h"

namespace lockstep::internal::inline parallel {
namespace {

namespace fs = std::filesystem;
using Dict = c10::impl::GenericDict;

constexpr FileFormat kFull = {.kind = "lockstep-full-checkpoint", .version = 2};
constexpr FileFormat kIndex = {.kind = "lockstep-shard-index", .version = 2};
constexpr FileFormat kShard = {.kind = "lockstep-shard", .version = 1};
constexpr std::string_view kIndexName = "lockstep.index";
constexpr std::string_view kShardPrefix = "lockstep-";

Dict NewDict() { return Dict(c10::StringType::get(), c10::AnyType::get()); }

template <typename Value, typename Convert = std::identity>
Dict ToDict(const std::map<std::string, Value>& map, Convert convert = {}) {
  Dict dict = NewDict();
  for (const auto& [key, value] : map) dict.insert(key, convert(value));
  return dict;
}

template <typename Convert>
auto FromDict(const c10::IValue& dict, Convert convert) {
  std::map<std::string, decltype(convert(dict))> map;
  for (const auto& entry : dict.toGenericDict()) {
    map.emplace(entry.key().toStringRef(), convert(entry.value()));
  }
  return map;
}

// Each entry is the list [start, size, shape...].
Dict FromCatalogue(const Catalogue& catalogue) {
  return ToDict(catalogue, [](const Stored& stored) {
    std::vector<int64_t> numbers = {stored.span.start, stored.span.size};
    numbers.insert(numbers.end(), stored.shape.begin(), stored.shape.end());
    return numbers;
  });
}

Catalogue ToCatalogue(const c10::IValue& dict) {
  return FromDict(dict, [](const c10::IValue& value) {
    const std::vector<int64_t> numbers = value.toIntVector();
    const Span span = {numbers.at(0), numbers.at(1)};
    return Stored{{numbers.begin() + 2, numbers.end()}, span};
  });
}

Dict FromOptimizer(const SavedOptimizer& optimizer) {
  Dict dict = NewDict();
  dict.insert("optimizer", optimizer.type);
  dict.insert("options",
              ToDict(optimizer.options, [](const OptionValues& values) {
                return ToDict(values);
              }));
  return dict;
}

SavedOptimizer ToOptimizer(const Dict& dict) {
  SavedOptimizer optimizer = {.type = dict.at("optimizer").toStringRef()};
  if (!dict.contains("options")) return optimizer;
  optimizer.options =
      FromDict(dict.at("options"), [](const c10::IValue& values) {
        return FromDict(values, std::mem_fn(&c10::IValue::toDouble));
      });
  return optimizer;
}

void Write(const fs::path& file, const FileFormat& format, const Dict& dict) {
  const std::vector<char> bytes = torch::jit::pickle_save(dict);
  OrThrow(WriteCheckedFile(file, format, {bytes.data(), bytes.size()}));
}

// Reads `file` and calls `use` with its dictionary. Returns a hash of its
// bytes.
template <typename Use>
size_t Open(const fs::path& file, const FileFormat& format, Use use) {
  const std::vector<char> bytes = [&] {
    const std::string text = OrThrow(ReadCheckedFile(file, format));
    return std::vector<char>(text.begin(), text.end());
  }();
  try {
    use(torch::jit::pickle_load(bytes).toGenericDict());
    return std::hash<std::string_view>()({bytes.data(), bytes.size()});
  } catch (const std::exception& error) {
    const std::string_view what = error.what();
    TORCH_CHECK(false, file.native(),
                " does not hold what its first line says: ",
                what.substr(0, what.find('\n')));
  }
}

// Whether `name` is a shard file, or a partial shard or index that an
// interrupted save has left.
bool IsOurs(std::string_view name) {
  if (name.starts_with(kIndexName)) return name.ends_with(".partial");
  return name.starts_with(kShardPrefix) &&
         (name.ends_with(".shard") ||
          (absl::StrContains(name, ".shard.") && name.ends_with(".partial")));
}

}  // namespace

std::string EncodeCatalogue(const Catalogue& catalogue) {
  const std::vector<char> bytes =
      torch::jit::pickle_save(FromCatalogue(catalogue));
  return {bytes.begin(), bytes.end()};
}

Catalogue DecodeCatalogue(const std::string& bytes) {
  return ToCatalogue(torch::jit::pickle_load({bytes.begin(), bytes.end()}));
}

void WriteFullFile(const fs::path& file, const SavedOptimizer& optimizer,
                   const TensorsByKey& tensors) {
  const Dict dict = FromOptimizer(optimizer);
  dict.insert("tensors", ToDict(tensors));
  Write(file, kFull, dict);
}

Fd LockFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  TORCH_CHECK(!error, "the folder ", folder,
              " cannot be made: ", error.message());
  Fd lock(open(folder.c_str(), O_RDONLY | O_CLOEXEC));
  TEMP_FAILURE_RETRY(flock(lock.get(), LOCK_EX));
  return lock;
}

std::string NewSaveId() {
  std::random_device random;
  return absl::StrFormat("%08x%08x", random(), random());
}

std::string ShardFileName(const std::string& save_id, int rank) {
  return absl::StrFormat("%s%s-rank%d.shard", kShardPrefix, save_id, rank);
}

void WriteShardFile(const fs::path& file, const TensorsByKey& pieces) {
  const Dict dict = NewDict();
  dict.insert("file", file.filename().string());
  dict.insert("tensors", ToDict(pieces));
  Write(file, kShard, dict);
}

void WriteIndex(const fs::path& folder, const SavedOptimizer& optimizer,
                const std::map<std::string, Catalogue>& files) {
  for (const auto& [name, catalogue] : files) {
    TORCH_CHECK(fs::exists(folder / name), (folder / name).native(),
                " was written by its rank, and rank 0 does not see it. All "
                "ranks must share the folder");
  }
  const Dict dict = FromOptimizer(optimizer);
  dict.insert("files", ToDict(files, FromCatalogue));
  Write(folder / kIndexName, kIndex, dict);

  // The checkpoint is complete, so a failure from here on only wastes disk
  // space.
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (IsOurs(name) && !files.contains(name)) fs::remove(entry->path(), error);
  }
}

CheckpointReader::CheckpointReader(const fs::path& path)
    : path_(path.filename() == kIndexName ? fs::absolute(path).parent_path()
                                          : path) {
  if (fs::is_directory(path_)) {
    TORCH_CHECK(fs::exists(path_ / kIndexName), path_.native(),
                " is a folder without ", kIndexName,
                ", so no sharded checkpoint was completed there");
    fingerprint_ = Open(path_ / kIndexName, kIndex, [&](const Dict& dict) {
      optimizer_ = ToOptimizer(dict);
      files_ = FromDict(dict.at("files"), ToCatalogue);
    });
    return;
  }
  TORCH_CHECK(!IsOurs(path_.filename().native()), path_.native(),
              " is part of a sharded checkpoint. Name its folder");
  fingerprint_ = Open(path_, kFull, [&](const Dict& dict) {
    optimizer_ = ToOptimizer(dict);
    full_ = TensorsOfDict(dict.at("tensors"));
  });
  for (const auto& [key, tensor] : full_)
    files_[""][key] = {tensor.sizes().vec(), {0, tensor.numel()}};
}

std::map<std::string, std::vector<int64_t>> CheckpointReader::Shapes() const {
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const auto& [name, catalogue] : files_) {
    for (const auto& [key, stored] : catalogue) shapes[key] = stored.shape;
  }
  return shapes;
}

TensorsByKey CheckpointReader::Read(
    const std::map<std::string, Span>& wanted) const {
  // The parts of each tensor, by the position of their first element.
  std::map<std::string, std::map<int64_t, at::Tensor>> parts;
  for (const auto& [name, catalogue] : files_) {
    TensorsByKey tensors = full_;
    for (const auto& [key, span] : wanted) {
      const auto stored = catalogue.find(key);
      if (stored == catalogue.end()) continue;
      const Span both = Overlap(span, stored->second.span);
      if (both.size == 0) continue;
      if (tensors.empty()) {
        Open(path_ / name, kShard, [&](const Dict& dict) {
          TORCH_CHECK(dict.at("file").toStringRef() == name, "it was saved as ",
                      dict.at("file").toStringRef());
          tensors = TensorsOfDict(dict.at("tensors"));
        });
      }
      parts[key][both.start] =
          tensors.at(key)
              .reshape({-1})
              .narrow(0, both.start - stored->second.span.start, both.size)
              .clone();
    }
  }

  TensorsByKey pieces;
  for (const auto& [key, span] : wanted) {
    std::vector<at::Tensor> row;
    for (auto& [start, part] : parts[key]) row.push_back(std::move(part));
    pieces[key] = row.empty() ? at::empty({0}) : at::cat(row);
    TORCH_CHECK(pieces[key].numel() == span.size, path_.native(),
                " lacks a part of \"", key, "\"");
  }
  return pieces;
}

}  // namespace lockstep::internal::inline parallel
