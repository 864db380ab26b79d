// For a main() of your own. `dist_cc_test` brings one if you have none.
//
//   int main(int argc, char** argv) {
//     lockstep::Init(&argc, argv);
//     testing::AddGlobalTestEnvironment(new MyEnvironment);
//     return RUN_ALL_TESTS();
//   }

#ifndef LOCKSTEP_HARNESS_INIT_H_
#define LOCKSTEP_HARNESS_INIT_H_

namespace lockstep {

// Takes the place of testing::InitGoogleTest(). Removes GoogleTest's, gMock's
// and Lockstep's flags from the arguments, and exits with a message if one of
// Lockstep's is wrong.
//
// A forked rank is a copy of the process as RUN_ALL_TESTS() starts. A spawned
// rank runs main() again up to there. No rank returns from RUN_ALL_TESTS().
//
// It also calls InitLauncher(), if the program links the launcher.
void Init(int* argc, char** argv);

}  // namespace lockstep

#endif  // LOCKSTEP_HARNESS_INIT_H_
