// Initialises Lockstep in a main() of your own. `dist_cc_test` supplies a
// main() if you have none.
//
//   int main(int argc, char** argv) {
//     lockstep::Init(&argc, argv);
//     testing::AddGlobalTestEnvironment(new MyEnvironment);
//     return RUN_ALL_TESTS();
//   }

#ifndef LOCKSTEP_HARNESS_INIT_H_
#define LOCKSTEP_HARNESS_INIT_H_

namespace lockstep {

// Call this instead of testing::InitGoogleTest(). It removes GoogleTest's,
// gMock's and Lockstep's flags from the arguments, and exits with an error
// message if one of Lockstep's is invalid.
//
// The test program calls it once, and becomes the supervisor. A forked rank is
// a copy of that process from the start of RUN_ALL_TESTS(). A spawned rank runs
// main() again, including Init(), up to the same point. No rank returns from
// RUN_ALL_TESTS().
//
// It also calls InitLauncher(), if the program links the launcher.
void Init(int* argc, char** argv);

}  // namespace lockstep

#endif  // LOCKSTEP_HARNESS_INIT_H_
