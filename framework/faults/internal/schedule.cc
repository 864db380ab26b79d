#include "lockstep/faults/internal/schedule.h"

#include <algorithm>
#include <random>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace lockstep::internal::inline faults {
namespace {

// Indexed by MomentKind.
constexpr std::string_view kWords[] = {"start", "before", "after", "sync",
                                       "point"};

// A straggler is held at no more than kHeldOfAKind moments of one kind. They
// include the first and last kHeldAtEachEnd, which is where set-up and
// checkpoints usually are.
constexpr int64_t kHeldOfAKind = 32;
constexpr int64_t kHeldAtEachEnd = 8;

// Splits a text such as "R0.after2" into "r0" and "after2".
std::vector<std::string> SeedParts(std::string_view text) {
  return absl::StrSplit(absl::AsciiStrToLower(absl::StripAsciiWhitespace(text)),
                        '.');
}

// Parses a part that consists of `word` and a number of at least `least`.
bool ParseSeedPart(std::string_view part, std::string_view word, int least,
                   auto& number) {
  return absl::ConsumePrefix(&part, word) && absl::SimpleAtoi(part, &number) &&
         number >= least;
}

std::optional<Hold> ParseHold(std::string_view text) {
  const std::vector<std::string> parts = SeedParts(text);
  Hold hold;
  if (parts.size() != 2 || !ParseSeedPart(parts[0], "r", 0, hold.rank))
    return std::nullopt;
  if (parts[1] == kWords[0]) return hold;
  for (size_t i = 1; i < std::size(kWords); ++i) {
    hold.place = static_cast<MomentKind>(i);
    if (ParseSeedPart(parts[1], kWords[i], 1, hold.number)) return hold;
  }
  return std::nullopt;
}

// The standard distributions are avoided, because their results differ between
// standard libraries.
int64_t Below(int64_t limit, std::mt19937_64& random) {
  return static_cast<int64_t>(random() % limit);
}

std::set<int64_t> SomeUpTo(int64_t count, std::mt19937_64& random) {
  std::set<int64_t> numbers;
  for (int64_t i = 0; i < std::min(count, kHeldAtEachEnd); ++i) {
    numbers.insert({1 + i, count - i});
  }
  while (std::ssize(numbers) < std::min(count, kHeldOfAKind)) {
    numbers.insert(1 + Below(count, random));
  }
  return numbers;
}

Schedule Straggler(int rank, const EventCounts& event_counts,
                   std::mt19937_64& random) {
  Schedule schedule;
  for (const auto& [place, count] :
       {std::pair(MomentKind::kAfterCall, event_counts.calls),
        {MomentKind::kAfterSync, event_counts.syncs},
        {MomentKind::kPoint, event_counts.points},
        {MomentKind::kBeforeCall, event_counts.calls},
        {MomentKind::kStart, 1}}) {
    for (const int64_t number : SomeUpTo(count, random)) {
      schedule.push_back({rank, place, number});
    }
  }
  return schedule;
}

}  // namespace

std::string ScheduleText(const Schedule& schedule) {
  return absl::StrJoin(schedule, ",", [](std::string* out, const Hold& hold) {
    absl::StrAppend(out, "r", hold.rank, ".",
                    kWords[static_cast<int>(hold.place)]);
    if (hold.place != MomentKind::kStart) absl::StrAppend(out, hold.number);
  });
}

std::optional<Schedule> ParseSchedule(std::string_view text) {
  Schedule schedule;
  for (const std::string_view part :
       absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const std::optional<Hold> hold = ParseHold(part);
    if (!hold || schedule.size() == kMaxHolds) return std::nullopt;
    schedule.push_back(*hold);
  }
  if (schedule.empty()) return std::nullopt;
  return schedule;
}

std::string FaultSiteText(const FaultSite& site) {
  return absl::StrCat(
      "r", site.rank, ".fault", site.number,
      site.phase == 0 ? "" : absl::StrCat(".phase", site.phase));
}

std::optional<FaultSite> ParseFaultSite(std::string_view text) {
  const std::vector<std::string> parts = SeedParts(text);
  FaultSite site;
  if (parts.size() < 2 || parts.size() > 3 ||
      !ParseSeedPart(parts[0], "r", 0, site.rank) ||
      !ParseSeedPart(parts[1], "fault", 1, site.number) ||
      (parts.size() == 3 && !ParseSeedPart(parts[2], "phase", 0, site.phase))) {
    return std::nullopt;
  }
  return site;
}

Schedule MakeSchedule(int index, const std::vector<EventCounts>& ranks,
                      uint64_t seed) {
  std::seed_seq seeds = {seed, seed >> 32, static_cast<uint64_t>(index)};
  std::mt19937_64 random(seeds);
  if (index < std::ssize(ranks)) return Straggler(index, ranks[index], random);

  Schedule schedule;
  // Draw from 2 to 64 holds, because some races need one rank to be late and
  // another to be early.
  for (int64_t draws = int64_t{2} << Below(6, random); draws > 0; --draws) {
    const auto rank = static_cast<int>(Below(std::ssize(ranks), random));
    const Schedule choices = Straggler(rank, ranks[rank], random);
    const Hold& hold = choices[Below(std::ssize(choices), random)];
    if (std::ranges::count(schedule, hold) == 0) schedule.push_back(hold);
  }
  return schedule;
}

Schedule Shrink(Schedule schedule,
                absl::FunctionRef<std::optional<bool>(const Schedule&)> fails) {
  for (ptrdiff_t chunk = std::ssize(schedule); chunk > 0;) {
    bool shrunk = false;
    // Remove from the back, to keep the holds that Straggler() puts first.
    for (ptrdiff_t end = std::ssize(schedule); end > 0; end -= chunk) {
      Schedule fewer = schedule;
      fewer.erase(fewer.begin() + std::max<ptrdiff_t>(end - chunk, 0),
                  fewer.begin() + end);
      const std::optional<bool> failed = fails(fewer);
      if (!failed) return schedule;
      if (*failed) schedule = std::move(fewer);
      shrunk = shrunk || *failed;
    }
    if (chunk > 1) {
      chunk = (std::min(chunk, std::ssize(schedule)) + 1) / 2;
    } else if (!shrunk) {
      break;
    }
  }
  return schedule;
}

}  // namespace lockstep::internal::inline faults
