#include "gtest/gtest.h"
#include "lockstep/harness/init.h"

int main(int argc, char** argv) {
  lockstep::Init(&argc, argv);
  return RUN_ALL_TESTS();
}
