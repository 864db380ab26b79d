// Finds gMock's registry of the mock objects that are alive.
//
// The registry is a static std::map that no header declares, and a stripped
// library has no symbol for it. So we register a mock of our own, and search
// the program's static data for the map that has gained exactly that entry.
// The search only reads, and the map is only ever changed by gMock itself.

#ifndef LOCKSTEP_HARNESS_INTERNAL_GTEST_MOCK_REGISTRY_H_
#define LOCKSTEP_HARNESS_INTERNAL_GTEST_MOCK_REGISTRY_H_

#include <map>
#include <set>
#include <string>

#include "gmock/gmock.h"

namespace lockstep::internal::inline gtest {

using MockMethod = testing::internal::UntypedFunctionMockerBase;

// Has the layout of gMock's MockObjectState.
struct MockState {
  const char* file;
  int line;
  std::string suite;
  std::string test;
  bool leakable;  // Whether the mock was given to Mock::AllowLeak().
  std::set<MockMethod*> methods;
};

// The key is the mock object's address. gMock's g_gmock_mutex guards the map.
using MockRegistry = std::map<const void*, MockState>;

// Returns the registry, or null if this gMock keeps it in a form that we do not
// recognise. Only the first call searches, and forked children inherit its
// result. Make that call early, as a thread that uses mocks during the search
// can make it miss.
const MockRegistry* FindMockRegistry();

// Makes the search miss. Call it before the first FindMockRegistry().
void HideMockRegistryForTesting();

}  // namespace lockstep::internal::inline gtest

#endif  // LOCKSTEP_HARNESS_INTERNAL_GTEST_MOCK_REGISTRY_H_
