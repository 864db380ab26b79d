#include "lockstep/harness/internal/supervisor/report/timeline.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lockstep/harness/internal/supervisor/report/json_text.h"
#include "lockstep/harness/internal/supervisor/verdict/injection_text.h"
#include "lockstep/harness/internal/supervisor/verdict/rank_failure.h"

namespace lockstep::internal::inline report {
namespace {

using absl::Duration;

// A key is a rank and the id of one of its journal entries.
using Key = std::pair<int, int64_t>;

struct Span {
  int rank = 0;
  std::string name;
  std::string_view category;
  Duration begin;
  Duration end;
  std::string outcome;  // Empty if the span ended normally.
  int64_t ordinal = 0;
  int lane = 0;
};

bool Lasts(const PlannedFault& fault) {
  return fault.action == PlannedFault::kFreeze ||
         fault.action == PlannedFault::kDelay;
}

class Trace {
 public:
  Trace(const TestRecord& record, const std::vector<Journal::Page>& pages)
      : start_(record.start_time) {
    for (const RankRecord& rank : record.ranks) {
      if (rank.end) last_ = std::max(last_, rank.end->time);
    }
    if (record.stop) last_ = record.stop->time;
    for (int rank = 0; rank < std::ssize(pages); ++rank) {
      const std::optional<ChildEnd>& end = record.ranks[rank].end;
      TakePage(rank, pages[rank], end ? std::min(end->time, last_) : last_,
               record.ranks[rank].EndedInOrder());
    }
    first_ = std::min(first_, last_);
  }

  void TakeInjections(const TestRecord& record) {
    for (const FiredInjection& each : record.injections) {
      const bool is_hold = each.request.is_hold;
      const std::string name = (is_hold ? "HELD: " : "INJECTED: ") +
                               InjectionText(each, record.injection_plan);
      if (!is_hold &&
          !Lasts(record.injection_plan.faults[each.request.index])) {
        Mark(each.rank, "fault", name, each.time);
        continue;
      }
      spans_[{each.rank, next_own_id_++}] = {
          .rank = each.rank,
          .name = name,
          .category = is_hold ? "hold" : "fault",
          .begin = each.time,
          .end = std::max(each.time, each.end.value_or(last_))};
    }
  }

  void TakeFailures(const TestRecord& record, const Verdict& verdict) {
    for (const RankFailure& failure : FindRankFailures(record).causes) {
      Mark(failure.rank, "failure",
           absl::StrCat("FAILED: ", KindName(failure.finding.kind), ": ",
                        failure.finding.sentence),
           failure.timing.time);
    }
    for (const Cause& cause : verdict.causes) {
      for (const Row& row :
           cause.kind == Kind::kTimeout ? verdict.waits : cause.rows) {
        const auto span = spans_.find({row.rank, row.serial});
        if (span == spans_.end() || span->second.category != "call") continue;
        span->second.category = "call,failure";
        span->second.name.insert(0, "FAILED: ");
        span->second.outcome =
            absl::StrCat(KindName(cause.kind), ": ", cause.sentence);
      }
    }
  }

  std::string Finish(std::string_view test) && {
    WriteSpans();
    int id = 0;
    for (const auto& [number, keys] : collectives_) WriteFlow(++id, keys);
    for (const std::vector<Key>& keys : transfers_) WriteFlow(++id, keys);
    return absl::StrCat(
        R"({"displayTimeUnit":"ms","otherData":{"test":)", JsonString(test),
        R"(},"traceEvents":[)", "\n",
        absl::StrJoin(events_, ",\n",
                      [&](std::string* out, const Event& event) {
                        absl::StrAppendFormat(
                            out, R"({"pid":%d,"tid":%d,"ts":%.3f,%s})",
                            event.rank + 1, ThreadId(event),
                            absl::ToDoubleMicroseconds(
                                std::max(event.time, first_) - first_),
                            event.fields);
                      }),
        "\n]}\n");
  }

 private:
  struct Event {
    int rank;
    int lane;
    Duration time;
    std::string fields;
  };

  // Perfetto keeps the id 0 for itself, and wants no two threads to share one.
  static int ThreadId(const Event& event) {
    return event.rank + 1 + event.lane * kMaxWorldSize;
  }

  template <typename... Pieces>
  void Add(int rank, int lane, Duration time, const Pieces&... fields) {
    events_.push_back({rank, lane, time, absl::StrCat(fields...)});
  }

  void TakePage(int rank, const Journal::Page& page, Duration end,
                bool ended_in_order) {
    Name("process", rank, 0,
         absl::StrCat("rank ", rank,
                      page.cut ? " (only its last entries)" : ""));
    Add(rank, 0, {},
        R"("ph":"M","name":"process_sort_index","args":{"sort_index":)", rank,
        "}");
    for (const JournalEntry& entry : page.entries) {
      // A prestarted rank has waited throughout the case before.
      const Duration time =
          std::max(absl::Nanoseconds(entry.nanoseconds), start_);
      // Whatever came after the stop was caused by the stop.
      if (time > end) continue;
      first_ = std::min(first_, time);
      const Key key = {rank, entry.id};
      if (entry.type <= JournalEntry::kStep) {
        constexpr std::string_view kCategories[] = {"call", "barrier", "step"};
        // No rank returns from the step in which it exits.
        const bool exits = ended_in_order && entry.type == JournalEntry::kStep;
        spans_[key] = {rank,         entry.text, kCategories[entry.type],
                       time,         end,        exits ? "" : "never ended",
                       entry.ordinal};
        if (entry.number != 0)
          collectives_[{entry.group, entry.number}].push_back(key);
      } else if (entry.type == JournalEntry::kMet) {
        transfers_.push_back({key, {entry.peer, entry.number}});
      } else if (entry.type == JournalEntry::kPoint) {
        Mark(rank, "point", entry.text, time);
      } else if (const auto span = spans_.find(key); span != spans_.end()) {
        span->second.end = std::max(time, span->second.begin);
        span->second.outcome =
            entry.type == JournalEntry::kEnd ? "" : "failed or was given up";
      }
    }
  }

  void Name(std::string_view what, int rank, int lane, std::string_view name) {
    Add(rank, lane, {}, R"("ph":"M","name":")", what,
        R"(_name","args":{"name":)", JsonString(name), "}");
  }

  void Mark(int rank, std::string_view category, std::string_view name,
            Duration time) {
    Add(rank, 0, time, R"("ph":"i","s":"t","cat":")", category, R"(","name":)",
        JsonString(name));
  }

  // Puts each span into the first lane in which it nests with the others.
  void WriteSpans() {
    std::vector<Span*> sorted;
    sorted.reserve(spans_.size());
    for (auto& [key, span] : spans_) sorted.push_back(&span);
    std::ranges::sort(sorted, {}, [](const Span* span) {
      return std::pair(span->begin, -span->end);
    });
    // The ends of the open spans, by rank and lane.
    std::map<std::pair<int, int>, std::vector<Duration>> open;
    for (Span* span : sorted) {
      for (;; ++span->lane) {
        const auto [lane, is_new] = open.try_emplace({span->rank, span->lane});
        if (is_new)
          Name("thread", span->rank, span->lane,
               span->lane == 0 ? absl::StrCat("rank ", span->rank)
                               : "overlapping calls");
        std::vector<Duration>& ends = lane->second;
        while (!ends.empty() && ends.back() <= span->begin) ends.pop_back();
        if (!ends.empty() && ends.back() < span->end) continue;
        ends.push_back(span->end);
        break;
      }
      std::vector<std::string> arguments;
      if (span->ordinal != 0)
        arguments.push_back(absl::StrCat(R"("call":)", span->ordinal));
      if (!span->outcome.empty())
        arguments.push_back(R"("outcome":)" + JsonString(span->outcome));
      Add(span->rank, span->lane, span->begin,
          absl::StrFormat(
              R"("ph":"X","dur":%.3f,"cat":"%s","name":%s,"args":{%s})",
              absl::ToDoubleMicroseconds(span->end - span->begin),
              span->category, JsonString(span->name),
              absl::StrJoin(arguments, ",")));
    }
  }

  // Links the spans of `keys` in the order in which they began.
  void WriteFlow(int id, const std::vector<Key>& keys) {
    std::vector<const Span*> chain;
    for (const Key& key : keys) {
      if (spans_.contains(key)) chain.push_back(&spans_.at(key));
    }
    if (chain.size() < 2) return;
    std::ranges::sort(chain, {}, &Span::begin);
    for (const Span* span : chain) {
      const char phase = span == chain.front()  ? 's'
                         : span == chain.back() ? 'f'
                                                : 't';
      Add(span->rank, span->lane, span->begin,
          absl::StrFormat(
              R"("ph":"%c","bp":"e","id":%d,"cat":"match","name":"match")",
              phase, id));
    }
  }

  const Duration start_;
  Duration first_ = absl::InfiniteDuration();
  Duration last_;
  std::map<Key, Span> spans_;
  // Spans of injections count from here, far from the ids of journal entries.
  int64_t next_own_id_ = INT64_MIN;
  std::map<std::pair<uint64_t, int64_t>, std::vector<Key>> collectives_;
  std::vector<std::vector<Key>> transfers_;
  std::vector<Event> events_;
};

}  // namespace

std::string Timeline(std::string_view test, const TestRecord& record,
                     const std::vector<Journal::Page>& pages,
                     const Verdict& verdict) {
  Trace trace(record, pages);
  trace.TakeInjections(record);
  trace.TakeFailures(record, verdict);
  return std::move(trace).Finish(test);
}

}  // namespace lockstep::internal::inline report
