// A test program whose only test was compiled out.

#include "lockstep/lockstep.h"

#ifdef A_MACRO_THAT_THE_BUILD_FORGOT
DIST_TEST(Forgotten, Fails, lockstep::World(2)) { FAIL(); }
#endif
