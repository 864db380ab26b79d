#include "lockstep/launch/worker.h"

#include "lockstep/groups/internal/connect/membership.h"

namespace lockstep {

int Worker::rank() const { return membership_.options().place.rank; }

int Worker::world_size() const {
  return membership_.options().place.world_size;
}

int Worker::local_rank() const { return rank() % local_world_size(); }

int Worker::local_world_size() const {
  return world_size() / *membership_.options().place.nodes;
}

int Worker::node_rank() const { return rank() / local_world_size(); }

c10::Device Worker::device() const { return membership_.options().device; }

const c10::intrusive_ptr<c10d::ProcessGroup>& Worker::group() const {
  return membership_.group();
}

c10::intrusive_ptr<c10d::Store> Worker::store() const {
  return membership_.store();
}

}  // namespace lockstep
