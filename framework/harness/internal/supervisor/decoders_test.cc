// Seeded property tests of the code that decodes input from users, ranks and
// nodes.

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/common/journal.h"
#include "lockstep/check/internal/common/mismatch.h"
#include "lockstep/check/internal/common/relaying_recorder.h"
#include "lockstep/harness/internal/common/flags.h"
#include "lockstep/harness/internal/common/memfd_payload.h"
#include "lockstep/harness/internal/supervisor/multinode/node_facts.h"
#include "lockstep/harness/internal/supervisor/multinode/node_link.h"
#include "lockstep/harness/internal/supervisor/report/report.h"
#include "lockstep/harness/internal/supervisor/report/timeline.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record_builder.h"
#include "lockstep/harness/internal/supervisor/verdict/verdict.h"
#include "lockstep/internal/base/bytes.h"
#include "lockstep/internal/base/mutations.h"
#include "lockstep/internal/base/text.h"
#include "nlohmann/json.hpp"

namespace lockstep::internal::inline supervisor {
namespace {

constexpr int kRounds = 5000;

absl::StatusOr<Flags> Parse(std::vector<std::string> words) {
  std::vector<char*> arguments(words.size());
  std::ranges::transform(words, arguments.begin(),
                         [](std::string& word) { return word.data(); });
  return ParseFlags(arguments, {});
}

TEST(AnyFlags, AreRefusedWithAReasonOrReadBackTheSame) {
  std::mt19937 random(1);
  int taken = 0;
  for (int i = 0; i < kRounds; ++i) {
    const absl::StatusOr<Flags> flags = Parse(
        absl::StrSplit(Mutate("--lockstep_seed=12:r0.after2,r1.start "
                              "--lockstep_timeout 90s --lockstep_check=off "
                              "--lockstep_start=spawn --lockstep_explore=20",
                              random),
                       ' '));
    if (!flags.ok()) {
      ASSERT_THAT(flags.status().message(),
                  testing::ContainsRegex("unknown flag|must be"));
      continue;
    }
    ++taken;
    ASSERT_EQ(FlagsToRerun(Parse(FlagsToRerun(*flags)).value()),
              FlagsToRerun(*flags));
  }
  EXPECT_GT(taken, kRounds / 50);
}

template <typename T>
void ExpectOneEncoding(const T& value) {
  std::mt19937 random(3);
  ASSERT_TRUE(FromBytes<T>(ToBytes(value)));
  for (int i = 0; i < kRounds; ++i) {
    const std::string bytes = Mutate(ToBytes(value), random);
    if (const std::optional<T> decoded = FromBytes<T>(bytes)) {
      ASSERT_EQ(ToBytes(*decoded), bytes);
    }
  }
}

TEST(AnyBytes, AreAStructOnlyIfItEncodesTheSame) {
  ExpectOneEncoding(
      Call{.signature = {"send", "int8[2]", {"a", "b"}}, .timed = true});
  ExpectOneEncoding(
      Finding{.sentence = "no", .rows = {{1, "barrier"}}, .notes = {"a"}});
  ExpectOneEncoding(
      InjectionPlan{{Fault::Kill(1, AtPoint("p")).internal_plan()}, {{2}}});
  ExpectOneEncoding(JournalEntry{.text = "allreduce"});
  ExpectOneEncoding(Assignment{
      .test = "A.B", .longest_life = absl::Seconds(3), .dir = "/tmp//a/"});
}

TEST(AnyBytes, KeepAnInfiniteDuration) {
  for (const absl::Duration infinite :
       {absl::InfiniteDuration(), -absl::InfiniteDuration()}) {
    EXPECT_EQ(FromBytes<absl::Duration>(ToBytes(infinite)), infinite);
  }
}

TEST(AnyBytes, AreRefusedIfTheyNameNoMessageOrNoPhase) {
  using to_supervisor::Message;
  EXPECT_FALSE(
      FromBytes<Message>(ToBytes(uint8_t{std::variant_size_v<Message>})));
  EXPECT_FALSE(
      FromBytes<Message>(ToBytes<Message>(to_supervisor::Step{StepKind{3}})));
}

TEST(AnyBytesOfANode, AreAStructOnlyIfItEncodesTheSame) {
  ExpectOneEncoding(Packet{packet::FromRank{
      .message = to_supervisor::Property{"a", ""}, .payload = "bc"}});
  ExpectOneEncoding(RecorderEvent(recorder_event::Join{"world", {0, 2}}));
  ExpectOneEncoding(NodeFacts{.host = "h", .gpu_ids = {"GPU-1", "GPU-2"}});
}

TEST(AnyFrameOfANode, IsAPacketOrEndsTheLinkWithAReason) {
  const std::string good =
      ToBytes(Packet{RankEvent(rank_event::Output{0, "hello"})});
  std::mt19937 random(8);
  int refused = 0;
  for (int i = 0; i < kRounds; ++i) {
    int ends[2];
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    Stream sender(Fd{ends[0]}, absl::Minutes(1));
    NodeLink link(Fd{ends[1]}, absl::Minutes(1));
    const std::string bytes = Mutate(good, random);
    sender.Send(bytes);
    if (const std::optional<Packet> packet = link.Next()) {
      ASSERT_EQ(ToBytes(*packet), bytes);
    } else {
      ASSERT_TRUE(absl::IsDataLoss(link.status())) << link.status();
      ++refused;
    }
  }
  EXPECT_THAT(refused, testing::AllOf(testing::Gt(0), testing::Lt(kRounds)));
}

std::string ReadDatagram(const Channel& channel) {
  std::string bytes(4096, '\0');
  bytes.resize(read(channel.fd(), bytes.data(), bytes.size()));
  return bytes;
}

TEST(AnyDatagram, IsRefusedOrHasNoMoreTextThanItHasBytes) {
  auto [sender, receiver] = *Channel::MakePair();
  ASSERT_TRUE(sender.Send<std::vector<std::string>>({"one", "and two"}));
  const std::string good = ReadDatagram(receiver);
  std::mt19937 random(4);
  for (int i = 0; i < kRounds; ++i) {
    const std::string bytes = Mutate(good, random);
    ASSERT_TRUE(WriteAll(sender.fd(), bytes).ok());
    const auto received =
        receiver.Receive<std::vector<std::string>>(absl::ZeroDuration());
    ASSERT_TRUE(received.ok() || absl::IsDataLoss(received.status()));
    if (!received.ok()) continue;
    if (*received) {
      for (const std::string& text : (*received)->message)
        ASSERT_THAT(bytes, testing::HasSubstr(text));
    }
  }
}

TEST(AnyBundle, IsRefusedOrAccountsForAllItsBytes) {
  std::vector<Fd> payloads;
  for (const char* text : {"one", "", "and three"})
    payloads.push_back(*MakePayload(text));
  const Fd bundle = *Bundle(payloads);
  ASSERT_THAT(*Unbundle(bundle), testing::ElementsAre("one", "", "and three"));
  std::string good(100, '\0');
  good.resize(pread(bundle.get(), good.data(), good.size(), 0));
  std::mt19937 random(5);
  for (int i = 0; i < kRounds; ++i) {
    const std::string bytes = Mutate(good, random);
    const auto parts = Unbundle(*MakePayload(bytes));
    if (!parts.ok()) continue;
    size_t size = 0;
    for (const std::string& part : *parts) size += sizeof(off_t) + part.size();
    ASSERT_EQ(size, bytes.size());
  }
}

TestRecord AnyRecord(std::mt19937& random) {
  const std::string text = "a \"b\"\\\n\xff";
  const to_supervisor::Message messages[] = {
      CrashReport(crash_report::FatalSignal{SIGSEGV}),
      CrashReport(crash_report::RequestedStack{text}),
      CrashReport(crash_report::Terminated{text}),
      CrashReport(crash_report::SanitizerReport{text}),
      ExceptionThrown{text, text, text},
      to_supervisor::Step{StepKind::kTeardown, text},
      to_supervisor::AssertionFailed{text, 1, {Kind::kAssertion, text, text}},
      to_supervisor::Skipped{text, 1, text},
      to_supervisor::Property{text, text},
      to_supervisor::EnterBarrier{text, {0, 1}},
      to_supervisor::CheckAmong{{1}},
      to_supervisor::AwaitCase(),
      to_supervisor::AwaitFutures(),
      to_supervisor::CaseFinished(),
      to_supervisor::Finished(),
      InjectionRequest(),
      EventCounts{3},
      Finding{.kind = Kind::kBufferRace,
              .sentence = "raced",
              .rows = {{1, "send", "", "", 2}}}};
  TestRecordBuilder builder(2);
  for (int i = 0; i < 8; ++i) {
    const to_supervisor::Message& good =
        messages[random() % std::size(messages)];
    builder.Sends(
        static_cast<int>(random() % 2),
        FromBytes<to_supervisor::Message>(Mutate(ToBytes(good), random))
            .value_or(good));
  }
  return builder.IsStopped("the deadline").record();
}

TEST(AnyMessagesOfRanks, AreNoPassAndGiveAReportThatIsText) {
  std::mt19937 random(6);
  for (int i = 0; i < kRounds; ++i) {
    const std::vector<ReportPart> parts =
        WriteReport(Judge(AnyRecord(random)), {});
    ASSERT_FALSE(parts.empty());
    for (const ReportPart& part : parts)
      ASSERT_EQ(Printable(part.text), part.text);
  }
}

TEST(AnyJournal, GivesValidJsonWhoseSpansNest) {
  std::mt19937 random(7);
  for (int round = 0; round < 300; ++round) {
    std::vector<Journal::Page> pages(2);
    for (int i = 0; i < 40; ++i) {
      const JournalEntry entry{
          .type = static_cast<JournalEntry::Type>(random() % 7),
          .nanoseconds = 1000L * i,
          .id = static_cast<int64_t>(random() % 6),
          .number = i % 4,
          .text = "\"\\\n\x01\xff"};
      const std::string bytes = ToBytes(entry);
      pages[i % 2].entries.push_back(
          FromBytes<JournalEntry>(i % 5 == 0 ? Mutate(bytes, random) : bytes)
              .value_or(entry));
    }
    const TestRecord record = AnyRecord(random);
    const auto trace =
        nlohmann::json::parse(Timeline("\"", record, pages, Judge(record)));
    std::map<int, std::vector<std::pair<double, double>>> lanes;
    for (const auto& event : trace["traceEvents"]) {
      if (event["ph"] != "X") continue;
      const double begin = event["ts"];
      const double end = begin + event["dur"].get<double>();
      const double slack = 1e-4 + end * 1e-15;
      for (const auto& [earlier, later] : lanes[event["tid"]]) {
        ASSERT_TRUE(begin >= earlier &&
                    (begin >= later - slack || end <= later + slack));
      }
      lanes[event["tid"]].emplace_back(begin, end);
    }
    ASSERT_FALSE(lanes.empty());
  }
}

}  // namespace
}  // namespace lockstep::internal::inline supervisor
