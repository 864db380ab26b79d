// The files of full and sharded checkpoints. Nothing here is collective, and
// all errors are exceptions that name the file.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_CHECKPOINT_FILES_H_
#define LOCKSTEP_PARALLEL_INTERNAL_CHECKPOINT_FILES_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/parallel/internal/optimizer_options.h"
#include "lockstep/parallel/internal/shard_layout.h"

namespace lockstep::internal::inline parallel {

using TensorsByKey = std::map<std::string, at::Tensor>;

// What one file has of a tensor.
struct Stored {
  std::vector<int64_t> shape;  // Of the whole.
  Span span;
};
using Catalogue = std::map<std::string, Stored>;

// To send one to another rank.
std::string EncodeCatalogue(const Catalogue& catalogue);
Catalogue DecodeCatalogue(const std::string& bytes);

// What a checkpoint says of its optimizer, apart from the state.
struct SavedOptimizer {
  std::string type;  // Such as "Adam", or empty if none was saved.
  // By the name of the parameter. Version 1 has none.
  std::map<std::string, OptionValues> options;
};

// The tensors lie on the CPU.
void WriteFullFile(const std::filesystem::path& file,
                   const SavedOptimizer& optimizer,
                   const TensorsByKey& tensors);

// Makes `folder`, and blocks until no other save has it. Where the file system
// has no locks, it does not wait.
Fd LockFolder(const std::filesystem::path& folder);

// Different each time, whatever has been seeded.
std::string NewSaveId();
std::string ShardFileName(const std::string& save_id, int rank);

void WriteShardFile(const std::filesystem::path& file,
                    const TensorsByKey& pieces);

// Makes `files` the checkpoint of `folder`, and removes all other shard files.
void WriteIndex(const std::filesystem::path& folder,
                const SavedOptimizer& optimizer,
                const std::map<std::string, Catalogue>& files);

class CheckpointReader {
 public:
  // Of a full checkpoint's file, or a sharded one's folder.
  explicit CheckpointReader(const std::filesystem::path& path);

  const SavedOptimizer& optimizer() const { return optimizer_; }
  // Tells this checkpoint from any other.
  size_t fingerprint() const { return fingerprint_; }
  std::map<std::string, std::vector<int64_t>> Shapes() const;

  // The `wanted` elements of each tensor, in one dimension. Holds one shard
  // file at a time.
  TensorsByKey Read(const std::map<std::string, Span>& wanted) const;

 private:
  std::filesystem::path path_;
  SavedOptimizer optimizer_;
  size_t fingerprint_ = 0;
  // By the name of the file, which is empty for a full checkpoint.
  std::map<std::string, Catalogue> files_;
  TensorsByKey full_;
};

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_CHECKPOINT_FILES_H_
