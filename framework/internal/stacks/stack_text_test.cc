#include "lockstep/internal/stacks/stack_text.h"

#include <string>

#include "gtest/gtest.h"

namespace lockstep::internal::inline stacks {
namespace {

// Returns the location that a report shows for a collective called by `frame`,
// which was called by Train().
std::string LocationOfCallBy(const Frame& frame) {
  return CallerIn({{"c10d::ProcessGroup::allreduce", "ProcessGroup.hpp:1"},
                   frame,
                   {"Train", "train.cc:3"}})
      .location;
}

TEST(CallerIn, PassesOverOurCodeHoweverItWasBuilt) {
  for (const char* location : {
           "bazel-out/bin/framework/_virtual_includes/x/lockstep/ddp.h:2",
           "/usr/include/lockstep/parallel/ddp.h:2",
           "/project/build/_deps/lockstep-src/framework/parallel/ddp.h:2",
           "external/lockstep/framework/parallel/ddp.cc:2",
           "train_test+0x2f",
       }) {
    EXPECT_EQ(LocationOfCallBy({"lockstep::Ddp::Run", location}), "train.cc:3")
        << location;
  }
}

TEST(CallerIn, StopsAtCodeThatOnlyLooksLikeOurs) {
  for (const Frame& frame : {
           Frame{"app::Step", "/project/framework/step.h:2"},
           Frame{"app::Step", "/home/lockstep/step.h:2"},
           Frame{"lockstep::Step", "suites/parity/schemes.h:2"},
           Frame{"lockstep::Step", "/src/lockstep/suites/step_test.cc:2"},
       }) {
    EXPECT_EQ(LocationOfCallBy(frame), frame.location + " from train.cc:3");
  }
}

TEST(StackText, EndsAtTheUsersCodeWhateverWasInlined) {
  EXPECT_EQ(StackText({{"Load", "train.cc:2"},
                       {"std::sort", "algorithm:9"},
                       {"Train", "train.cc:3"},
                       {"std::apply", "tuple:7"},
                       {"lockstep::internal::launch::Work", "test+0x1"},
                       {"std::invoke", "test+0x2"},
                       {"lockstep::internal::launch::RunWorker", "test+0x3"},
                       {"main", "test+0x4"}}),
            "#0 Load  train.cc:2\n#1 std::sort  algorithm:9\n"
            "#2 Train  train.cc:3\n");
}

}  // namespace
}  // namespace lockstep::internal::inline stacks
