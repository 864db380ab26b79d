#include "tickets.h"

#include "lockstep/lockstep.h"

namespace example {
namespace {

using ::lockstep::World;

int Draw() { return DrawTicket(lockstep::SharedDir() / "counter"); }

// Explore() also holds each rank back in turn. Without the lock, that fails.
DIST_TEST(Tickets, AreEachDrawnOnce, World(2, 4).Explore(8)) {
  Draw();
  lockstep::Sync();
  if (lockstep::Rank() == 0) {
    EXPECT_EQ(Draw(), lockstep::WorldSize() + 1);
  }
}

DIST_TEST(Tickets, OutliveAProcessThatDiesWithTheLock,
          World(2).Inject(lockstep::Fault::Kill(1,
                                                lockstep::AtPoint("read")))) {
  if (lockstep::Rank() == 1) Draw();
  lockstep::Sync();  // Waits only for the survivors.
  EXPECT_EQ(Draw(), 1);
}

}  // namespace
}  // namespace example
