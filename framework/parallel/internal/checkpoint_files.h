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

// Which elements of a tensor one file holds.
struct Stored {
  std::vector<int64_t> shape;  // The shape of the whole tensor.
  Span span;
};
using Catalogue = std::map<std::string, Stored>;

// These serialize a catalogue, so that it can be sent to another rank.
std::string EncodeCatalogue(const Catalogue& catalogue);
Catalogue DecodeCatalogue(const std::string& bytes);

// What a checkpoint says of its optimizer, apart from the state.
struct SavedOptimizer {
  std::string type;  // Such as "Adam", or empty if none was saved.
  // The options of each parameter, by its name. Format version 1 has none.
  std::map<std::string, OptionValues> options;
};

// Writes a full checkpoint. The tensors must be on the CPU.
void WriteFullFile(const std::filesystem::path& file,
                   const SavedOptimizer& optimizer,
                   const TensorsByKey& tensors);

// Creates `folder`, and blocks until no other save holds its lock. Where the
// file system has no locks, it does not wait.
Fd LockFolder(const std::filesystem::path& folder);

// Returns a random id, which does not depend on any seed of the program.
std::string NewSaveId();
std::string ShardFileName(const std::string& save_id, int rank);

void WriteShardFile(const std::filesystem::path& file,
                    const TensorsByKey& pieces);

// Writes the index that makes `files` the checkpoint of `folder`, and removes
// all other shard files.
void WriteIndex(const std::filesystem::path& folder,
                const SavedOptimizer& optimizer,
                const std::map<std::string, Catalogue>& files);

class CheckpointReader {
 public:
  // `path` is the file of a full checkpoint, or the folder of a sharded one.
  explicit CheckpointReader(const std::filesystem::path& path);

  const SavedOptimizer& optimizer() const { return optimizer_; }
  // A hash that tells this checkpoint from any other.
  size_t fingerprint() const { return fingerprint_; }
  std::map<std::string, std::vector<int64_t>> Shapes() const;

  // Returns the `wanted` elements of each tensor, flattened. It holds only one
  // shard file in memory at a time.
  TensorsByKey Read(const std::map<std::string, Span>& wanted) const;

 private:
  std::filesystem::path path_;
  SavedOptimizer optimizer_;
  size_t fingerprint_ = 0;
  // What each file holds, by its name. The name is empty for a full checkpoint.
  std::map<std::string, Catalogue> files_;
  TensorsByKey full_;
};

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_CHECKPOINT_FILES_H_
