// The functions that a test calls inside a rank.
//
// They work from any thread of a rank: in the test body, the fixture,
// SetUpTestSuite() and environments. Outside a rank, all but InRank() throw
// std::logic_error. Only Sync() must be called by every rank, and only Sync()
// waits for other ranks.

#ifndef LOCKSTEP_HARNESS_RANK_H_
#define LOCKSTEP_HARNESS_RANK_H_

#include <cstdint>
#include <filesystem>

namespace lockstep {

// Returns false in a plain TEST, and in the set-up that runs for one.
bool InRank();

// Returns this rank's number, from 0 to WorldSize() - 1.
int Rank();
int WorldSize();

// Returns which phase of a world with Then() this is, counted from 0.
int Phase();

// Returns how often Fault::Restart() has restarted this rank in this phase.
int Restarts();

// Blocks until every rank has called it, or the test is stopped. It never uses
// the process group under test. Calls from several threads of one rank are
// serialized.
void Sync();

// Returns a directory that the test's ranks share. It is new and empty for each
// test, lasts through all its phases, and is removed afterwards. On a cluster
// each node has its own, unless
// --lockstep_cluster_dir is given.
std::filesystem::path SharedDir();

inline constexpr int kMaxPorts = 64;

// Returns a free TCP port for use on loopback, reserved for this test. It is
// the same on all ranks. It is different for each `index` below kMaxPorts, and
// from MASTER_PORT. The call waits only for the supervisor's reply, and other
// ranks do not have to make it. On a cluster the port is free on rank 0's node.
int Port(int index = 0);

// Returns the run's seed (--lockstep_seed), which is the same on all ranks. On
// rank 0, LibTorch's generators start from it. On each other rank they start
// from a seed derived from it, unless the world has SameSeed(). std::rand()
// starts from it on all ranks, because separate real processes also share its
// default seed.
uint64_t Seed();

}  // namespace lockstep

#endif  // LOCKSTEP_HARNESS_RANK_H_
