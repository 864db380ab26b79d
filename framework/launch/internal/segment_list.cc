#include "lockstep/launch/internal/segment_list.h"

#include <fcntl.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "ATen/ops/empty.h"
#include "c10/core/CPUAllocator.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/internal/base/process_local.h"
#include "lockstep/launch/internal/codec.h"
#include "lockstep/launch/internal/segment.h"
#include "lockstep/launch/shared_tensor.h"

namespace lockstep::internal::inline launch {
namespace {

using MappingPtr = std::shared_ptr<Mapping>;

// Storages share a segment, and so its descriptor and its lifetime, up to this.
constexpr size_t kSegmentBytes = size_t{64} << 20;

// A private storage below this is copied out, and keeps no segment alive.
constexpr size_t kWorthMapping = size_t{1} << 20;

struct Place {
  size_t segment = 0;
  size_t offset = 0;
  size_t size = 0;
};

struct TensorLayout {
  size_t storage;
  at::ScalarType dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset;
  bool requires_grad;
  bool conjugated;
  bool negated;
  bool shared;
};

// Its Place is at the start of the first segment.
struct Contents {
  Place bytes;
  std::vector<Place> storages;
  std::vector<std::optional<TensorLayout>> tensors;
};

void Release(void* context) { delete static_cast<MappingPtr*>(context); }

at::DataPtr PointerInto(const MappingPtr& mapping, size_t offset) {
  return {mapping->data() + offset, new MappingPtr(mapping), Release, at::kCPU};
}

const Mapping* SharedMappingOf(const at::Storage& storage) {
  const auto* mapping = storage.data_ptr().cast_context<MappingPtr>(Release);
  return mapping != nullptr && (*mapping)->shared_segment().valid()
             ? mapping->get()
             : nullptr;
}

std::string_view BytesOf(const at::Storage& storage) {
  return {static_cast<const char*>(storage.data()), storage.nbytes()};
}

void MoveToOneSegment(const std::vector<at::Storage>& storages) {
  SegmentBuilder builder;
  std::vector<size_t> offsets;
  offsets.reserve(storages.size());
  for (const at::Storage& storage : storages)
    offsets.push_back(builder.Add(BytesOf(storage)));
  const MappingPtr mapping = OrThrow(
      Mapping::Of(OrThrow(builder.Build(Sharing::kShared)), Sharing::kShared));
  for (size_t i = 0; i < storages.size(); ++i) {
    storages[i].set_data_ptr_noswap(PointerInto(mapping, offsets[i]));
  }
}

class Packer {
 public:
  SegmentList Pack(const Encoded& encoded) && {
    Place contents_place;
    builder_.Add({reinterpret_cast<const char*>(&contents_place),
                  sizeof(contents_place)});
    contents_.bytes = Copy(encoded.bytes);
    for (const CarriedTensor& carried : encoded.tensors) {
      contents_.tensors.push_back(LayoutOf(carried));
    }
    const std::string contents = Encode(contents_).bytes;
    contents_place = Copy(contents);
    segment_list_[0] = OrThrow(builder_.Build(Sharing::kPrivate));
    return std::move(segment_list_);
  }

 private:
  Place Copy(std::string_view bytes) {
    return {.offset = builder_.Add(bytes), .size = bytes.size()};
  }

  Place PlaceOf(const at::Storage& storage, bool shared) {
    if (storage.device_type() != at::kCPU) {
      const at::Tensor bytes =
          at::empty({0}, at::device(storage.device()).dtype(at::kByte))
              .set_(storage);
      return Copy(BytesOf(from_devices_.emplace_back(bytes.cpu()).storage()));
    }
    const Mapping* mapping = shared ? SharedMappingOf(storage) : nullptr;
    if (mapping == nullptr) return Copy(BytesOf(storage));
    const auto [entry, is_new] =
        segments_.try_emplace(mapping, segment_list_.size());
    if (is_new && !segment_list_
                       .emplace_back(fcntl(mapping->shared_segment().get(),
                                           F_DUPFD_CLOEXEC, 0))
                       .valid()) {
      OrThrow(absl::ErrnoToStatus(errno, "cannot pass on shared memory"));
    }
    return {.segment = entry->second,
            .offset =
                static_cast<size_t>(BytesOf(storage).data() - mapping->data()),
            .size = storage.nbytes()};
  }

  std::optional<TensorLayout> LayoutOf(const CarriedTensor& carried) {
    const at::Tensor& tensor = carried.tensor;
    if (!tensor.defined()) return std::nullopt;
    const auto [entry, is_new] = storages_.try_emplace(
        {tensor.storage().unsafeGetStorageImpl(), carried.shared},
        contents_.storages.size());
    if (is_new)
      contents_.storages.push_back(PlaceOf(tensor.storage(), carried.shared));
    return {{.storage = entry->second,
             .dtype = tensor.scalar_type(),
             .sizes = tensor.sizes().vec(),
             .strides = tensor.strides().vec(),
             .offset = tensor.storage_offset(),
             .requires_grad = tensor.requires_grad(),
             .conjugated = tensor.is_conj(),
             .negated = tensor.is_neg(),
             .shared = carried.shared}};
  }

  SegmentBuilder builder_;
  Contents contents_;
  SegmentList segment_list_ = SegmentList(1);
  std::map<const Mapping*, size_t> segments_;
  std::map<std::pair<const void*, bool>, size_t> storages_;
  std::vector<at::Tensor> from_devices_;
};

at::Storage StorageAt(const Place& place, const MappingPtr& mapping) {
  c10::Allocator* const allocator = c10::GetCPUAllocator();
  const bool mapped = place.segment != 0 || place.size >= kWorthMapping;
  at::DataPtr data = mapped ? PointerInto(mapping, place.offset)
                            : allocator->allocate(place.size);
  if (!mapped && place.size > 0) {
    std::memcpy(data.get(), mapping->data() + place.offset, place.size);
  }
  return {at::Storage::use_byte_size_t(), place.size, std::move(data),
          allocator,
          /*resizable=*/true};
}

at::Tensor TensorOn(const at::Storage& storage, const TensorLayout& layout) {
  at::Tensor tensor = at::empty({0}, at::dtype(layout.dtype));
  tensor.set_(storage, layout.offset, layout.sizes, layout.strides);
  tensor._set_conj(layout.conjugated);
  tensor._set_neg(layout.negated);
  return tensor.set_requires_grad(layout.requires_grad);
}

}  // namespace

void MoveToSharedMemory(const Encoded& encoded) {
  // Two threads may launch with one tensor.
  struct Lock : std::mutex {};
  const std::scoped_lock<std::mutex> lock(ProcessLocal<Lock>());
  std::map<const void*, at::Storage> storages;
  for (const auto& [tensor, shared] : encoded.tensors) {
    if (!shared || !tensor.defined()) continue;
    if (!tensor.is_cpu()) {
      throw std::invalid_argument(
          "a tensor on " + tensor.device().str() +
          " cannot be shared with workers. Move it to the CPU");
    }
    const at::Storage& storage = tensor.storage();
    if (storage.nbytes() > 0 && SharedMappingOf(storage) == nullptr) {
      storages.emplace(storage.unsafeGetStorageImpl(), storage);
    }
  }
  std::vector<at::Storage> batch;
  size_t bytes = 0;
  for (const auto& [key, storage] : storages) {
    if (!batch.empty() && bytes + storage.nbytes() > kSegmentBytes) {
      MoveToOneSegment(std::exchange(batch, {}));
      bytes = 0;
    }
    batch.push_back(storage);
    bytes += storage.nbytes();
  }
  if (!batch.empty()) MoveToOneSegment(batch);
}

SegmentList Pack(const Encoded& encoded) { return Packer().Pack(encoded); }

Encoded Unpack(SegmentList segment_list) {
  std::vector<MappingPtr> mappings;
  for (Fd& segment : segment_list) {
    const Sharing sharing =
        mappings.empty() ? Sharing::kPrivate : Sharing::kShared;
    mappings.push_back(OrThrow(Mapping::Of(std::move(segment), sharing)));
  }
  const auto bytes_at = [&](const Place& place) {
    return std::string(mappings.at(0)->data() + place.offset, place.size);
  };
  Place contents_place;
  std::memcpy(&contents_place, mappings.at(0)->data(), sizeof(contents_place));
  const auto contents = Decode<Contents>({.bytes = bytes_at(contents_place)});

  std::vector<at::Storage> storages;
  storages.reserve(contents.storages.size());
  for (const Place& place : contents.storages) {
    storages.push_back(StorageAt(place, mappings.at(place.segment)));
  }
  Encoded encoded{.bytes = bytes_at(contents.bytes)};
  for (const std::optional<TensorLayout>& layout : contents.tensors) {
    CarriedTensor& carried = encoded.tensors.emplace_back();
    if (layout)
      carried = {TensorOn(storages.at(layout->storage), *layout),
                 layout->shared};
  }
  return encoded;
}

}  // namespace lockstep::internal::inline launch

bool lockstep::IsShared(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() &&
         internal::SharedMappingOf(tensor.storage()) != nullptr;
}
