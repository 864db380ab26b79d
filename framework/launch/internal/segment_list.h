// Puts an encoded value into shared memory, and takes it out again.
//
// The first segment is private to each receiver, and holds the bytes and
// the tensors that are copied. The others hold the tensors that are shared.
// Each storage is written once, so tensors that share one still do.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_SEGMENT_LIST_H_
#define LOCKSTEP_LAUNCH_INTERNAL_SEGMENT_LIST_H_

#include "ATen/core/Tensor.h"
#include "lockstep/launch/internal/protocol.h"
#include "lockstep/launch/internal/wire.h"

namespace lockstep::internal::inline launch {

// Moves the tensors that are to be shared. If it throws, all still have their
// values.
void MoveToSharedMemory(const Encoded& encoded);

// Copies a tensor that is not in shared memory.
SegmentList Pack(const Encoded& encoded);

Encoded Unpack(SegmentList segment_list);

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_SEGMENT_LIST_H_
