#include "lockstep/cluster/internal/host_list.h"

#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep::internal::inline cluster {
namespace {

using ::testing::HasSubstr;

std::string Expanded(std::string_view list) {
  const auto hosts = ExpandHostList(list);
  return hosts.ok() ? absl::StrJoin(*hosts, " ") : hosts.status().ToString();
}

TEST(HostList, ExpandsRangesAndKeepsTheirWidth) {
  EXPECT_EQ(Expanded("gpu[01-04,07]"), "gpu01 gpu02 gpu03 gpu04 gpu07");
  EXPECT_EQ(Expanded("n[9-11]"), "n9 n10 n11");
  EXPECT_EQ(Expanded("n[099-100]"), "n099 n100");
  EXPECT_EQ(Expanded("login-1.example"), "login-1.example");
  EXPECT_EQ(Expanded("a[1,2]-ib,b,c[3]"), "a1-ib a2-ib b c3");
  EXPECT_EQ(Expanded("r[1-2]n[1-2]"), "r1n1 r1n2 r2n1 r2n2");
  EXPECT_EQ(Expanded(" a[1, 3 - 4], b c,\n"), "a1 a3 a4 b c");
}

TEST(HostList, SaysWhatIsWrong) {
  const std::pair<std::string, std::string> cases[] = {
      {"gpu[01-04", "lacks its closing bracket"},
      {"gpu01]", "cannot be part of"},
      {"gpu[]", "is neither a number nor a range"},
      {"gpu[1-]", "\"1-\" is neither"},
      {"gpu[+1]", "is neither"},
      {"gpu[[1]]", "is neither"},
      {"gpu[4-1]", "\"4-1\" runs backwards"},
      {"a;b", "cannot be part of"},
      {" , ", "names no host"},
      {std::string(300, 'a'), "too long"},
      {"n[0-4294967295]", "more than 65536"},
      {"n[0-999]m[0-999]", "more than 65536"},
      {"n[1-65536],m", "more than 65536"}};
  for (const auto& [list, problem] : cases) {
    EXPECT_THAT(Expanded(list), HasSubstr(problem)) << list;
  }
  EXPECT_EQ(ExpandHostList("n[1-65536]")->size(), kMaxHosts);
}

TEST(HostList, UndoesCompression) {
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    std::vector<std::string> hosts;
    std::vector<std::string> patterns;
    for (unsigned name = 0, names = 1 + random() % 3; name < names; ++name) {
      const int width = static_cast<int>(1 + random() % 4);
      std::vector<std::string> ranges;
      for (unsigned i = 0, count = 1 + random() % 3; i < count; ++i) {
        const unsigned first = random() % 120;
        const unsigned last = first + random() % 12;
        ranges.push_back(
            absl::StrFormat("%0*d-%0*d", width, first, width, last));
        for (unsigned n = first; n <= last; ++n) {
          hosts.push_back(absl::StrFormat("h%d-%0*d", name, width, n));
        }
      }
      patterns.push_back(
          absl::StrCat("h", name, "-[", absl::StrJoin(ranges, ","), "]"));
    }
    ASSERT_EQ(Expanded(absl::StrJoin(patterns, ",")),
              absl::StrJoin(hosts, " "));
  }
}

TEST(HostList, GivesOnlyPlainNamesForAnyText) {
  constexpr std::string_view kAlphabet = "[]-, a019\xff";
  std::mt19937 random(2);
  int accepted = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string list(random() % 10, ' ');
    for (char& c : list) c = kAlphabet[random() % kAlphabet.size()];
    const auto hosts = ExpandHostList(list);
    if (!hosts.ok()) continue;
    ++accepted;
    for (const std::string& host : *hosts) {
      ASSERT_TRUE(!host.empty() &&
                  host.find_first_of("[], \xff") == std::string::npos)
          << list;
    }
  }
  EXPECT_GT(accepted, 1000);
}

}  // namespace
}  // namespace lockstep::internal::inline cluster
