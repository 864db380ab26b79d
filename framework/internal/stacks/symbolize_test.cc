#include "lockstep/internal/stacks/symbolize.h"

#include <elf.h>

#include <csignal>
#include <cstdint>
#include <fstream>
#include <random>
#include <sstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/process/private_dir.h"
#include "lockstep/internal/stacks/elf_symbols.h"
#include "lockstep/internal/stacks/raw_stack.h"

namespace lockstep::internal::inline stacks {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

RawStack stack;

[[gnu::noinline]] int CaptureHere() {
  return stack.Capture(), __LINE__;  // NOLINT: one line for both
}

std::vector<Frame> FramesOf(std::string_view raw) {
  const NamedStacks named = Symbolize({std::string(raw)}, absl::Minutes(1));
  EXPECT_EQ(named.problem, "");
  return named.frames.at(std::string(raw));
}

auto Calls(const std::string& function) {
  return Field(&Frame::function, EndsWith(function));
}

TEST(Symbolize, NamesTheFunctionAndTheLineOfACall) {
  const int line = CaptureHere();
  EXPECT_THAT(
      FramesOf(stack.text()),
      Contains(AllOf(
          Calls("::CaptureHere"),
          Field(&Frame::location,
                absl::StrCat("framework/internal/stacks/symbolize_test.cc:",
                             line)))));
}

TEST(Symbolize, AHandlersStackStartsWhereTheSignalCame) {
  std::signal(SIGUSR1, [](int /*signal*/) { CaptureHere(); });
  raise(SIGUSR1);
  EXPECT_THAT(FramesOf(stack.text()),
              AllOf(Contains(Calls("::TestBody")),
                    Not(Contains(Calls("::CaptureHere")))));
}

TEST(Symbolize, WithoutTimeForLinesKeepsTheNamesAndSaysWhy) {
  CaptureHere();
  const std::string raw(stack.text());
  const NamedStacks named = Symbolize({raw}, absl::ZeroDuration());
  EXPECT_THAT(named.frames.at(raw), Contains(Calls("::CaptureHere")));
  // The child may finish before we first check the time, even with a limit of
  // 0.
  const bool has_lines = testing::Value(
      named.frames.at(raw),
      Contains(Field(&Frame::location, HasSubstr("symbolize_test.cc:"))));
  EXPECT_EQ(named.problem,
            has_lines ? "" : "no source lines: reading them took more than 0");
}

TEST(EarlySymbolizer, NamesTheEarlyStacksAndLaterOnesAlike) {
  CaptureHere();
  const std::string early(stack.text());
  EarlySymbolizer symbolizer({early}, absl::Minutes(1));
  CaptureHere();
  const std::string later(stack.text());
  const NamedStacks named = symbolizer.Finish({early, later});
  EXPECT_EQ(named.frames.at(early), FramesOf(early));
  EXPECT_EQ(named.frames.at(later), FramesOf(later));
}

TEST(Symbolize, AFileThatIsGoneKeepsItsNameAndAddress) {
  EXPECT_THAT(FramesOf("1f /no/such dir/libx.so\nnonsense\n"),
              ElementsAre(Frame{.location = "libx.so+0x1f"}));
}

TEST(FindElfSymbols, ReadsNothingOutsideADamagedFile) {
  std::ostringstream contents;
  contents << std::ifstream("/proc/self/exe").rdbuf();
  const std::string whole = contents.str();
  Elf64_Ehdr header;
  whole.copy(reinterpret_cast<char*>(&header), sizeof(header));
  stack.Assign({reinterpret_cast<uintptr_t>(&CaptureHere)});
  const uint64_t address = std::stoull(std::string(stack.text()), nullptr, 16);

  const PrivateDir dir = PrivateDir::Make().value();
  const auto names_in = [&](const std::string& bytes) {
    std::ofstream(dir.path() / "file") << bytes;
    return FindElfSymbols(dir.path() / "file", {address}).mangled_names;
  };
  EXPECT_THAT(names_in(whole)[address], HasSubstr("CaptureHere"));
  EXPECT_THAT(names_in(whole.substr(0, header.e_shoff)), IsEmpty());
  EXPECT_THAT(names_in(""), IsEmpty());

  // The section headers hold all offsets and sizes.
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    std::string damaged = whole;
    for (int i = 0; i < 100; ++i) {
      damaged[header.e_shoff + random() % (whole.size() - header.e_shoff)] =
          static_cast<char>(random());
    }
    EXPECT_LE(names_in(damaged).size(), 1);
  }
}

}  // namespace
}  // namespace lockstep::internal::inline stacks
