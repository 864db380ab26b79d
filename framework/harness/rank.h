// What a rank can ask and do.
//
// All of it works from any thread of a rank: in the body, the fixture,
// SetUpTestSuite() and environments. Elsewhere, everything but InRank() throws
// std::logic_error.

#ifndef LOCKSTEP_HARNESS_RANK_H_
#define LOCKSTEP_HARNESS_RANK_H_

#include <cstdint>
#include <filesystem>

namespace lockstep {

// False in a plain TEST, and in the set-up that is run for one.
bool InRank();

// From 0 to WorldSize() - 1.
int Rank();
int WorldSize();

// Blocks until every rank has called it, or the test is stopped. It never
// touches the group under test. Calls from several threads take turns.
void Sync();

// A directory that is new and empty for each test, common to its ranks, and
// removed afterwards. On a cluster each node has its own, unless
// --lockstep_cluster_dir is given.
std::filesystem::path SharedDir();

inline constexpr int kMaxPorts = 64;

// A free TCP port for use on loopback, reserved for this test. It is equal on
// all ranks, and differs for each `index` below kMaxPorts and from MASTER_PORT.
// No other rank need make the call. On a cluster it is free on rank 0's node.
int Port(int index = 0);

// The run's seed (--lockstep_seed), equal on all ranks. On rank 0, LibTorch's
// generators start from it. On each other rank they start from a seed that is
// derived from it, unless the world has SameSeed(). std::rand() starts from it
// on all ranks, as its default seed is the same in every real process too.
uint64_t Seed();

}  // namespace lockstep

#endif  // LOCKSTEP_HARNESS_RANK_H_
