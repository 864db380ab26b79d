#include "lockstep/expect/call_log.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/expect/internal/leaves.h"
#include "lockstep/groups/internal/call_observer.h"
#include "lockstep/groups/internal/cuda_graphs.h"
#include "lockstep/internal/base/process_local.h"
#include "lockstep/internal/stacks/stack_text.h"
#include "lockstep/internal/stacks/symbolize.h"

namespace lockstep {
namespace internal::inline expect {
namespace {

struct LiveCallLogs {
  std::mutex mutex;
  // For each log, the calls that its calls() has not yet returned.
  std::map<const CallLog*, std::vector<LoggedCall>> unread;
};

struct SiteTexts {
  std::mutex mutex;
  std::map<int, std::string> by_site;
};

// The device runs a graph some time after its launch. A wait for the device
// would invalidate a capture.
void AwaitLaunchedGraphs() {
  if (!MayHaveReplays() || IsCapturingGraph()) return;
  const int result = AwaitReplays();
  if (result == 0) return;
  throw std::runtime_error(
      absl::StrCat("lockstep::CallLog could miss the calls of CUDA graphs, as "
                   "cuCtxSynchronize() returned ",
                   result,
                   ". Use the log on a thread that has used the GPU, while no "
                   "stream is capturing"));
}

void AddToCallLogs(const ObservedCall& observed) {
  const Call& call = observed.call;
  const LoggedCall logged{call.signature.op,   observed.group,
                          observed.bytes,      call.signature.label,
                          ArgumentsText(call), {call.site}};
  auto& logs = ProcessLocal<LiveCallLogs>();
  const std::scoped_lock lock(logs.mutex);
  for (auto& [log, calls] : logs.unread) calls.push_back(logged);
}

// Finding lines is slow, but not much slower for many stacks than for one. So
// this also looks up the sites that follow `first`, which a printed log will
// need next.
void LookUpSites(int first, Recorder& recorder,
                 std::map<int, std::string>& texts) {
  constexpr int kSitesAtOnce = 32;
  std::map<int, std::string> stacks;
  std::set<std::string> distinct;
  for (int site = first; site < first + kSitesAtOnce; ++site) {
    std::string stack = recorder.StackOf(site);
    if (stack.empty()) continue;
    distinct.insert(stack);
    stacks[site] = std::move(stack);
  }
  NamedStacks named = Symbolize(distinct, absl::Seconds(10));
  for (const auto& [site, stack] : stacks) {
    const Frame caller = CallerIn(named.frames[stack]);
    if (!caller.location.empty())
      texts[site] = absl::StrCat(caller.function, " ", caller.location);
  }
  texts.try_emplace(first, "an unknown place");
}

}  // namespace

void RequireOperation(std::string_view op) {
  // These are the names that groups/checked.cc gives.
  constexpr std::string_view kOperations[] = {"all_gather_single",
                                              "all_gather_single_coalesced",
                                              "all_to_all_single",
                                              "allgather",
                                              "allgather_coalesced",
                                              "allreduce",
                                              "allreduce_coalesced",
                                              "allreduce_sparse",
                                              "alltoall",
                                              "barrier",
                                              "broadcast",
                                              "gather",
                                              "gather_single",
                                              "monitoredBarrier",
                                              "recv",
                                              "recvAnysource",
                                              "reduce",
                                              "reduce_scatter",
                                              "reduce_scatter_single",
                                              "reduce_scatter_single_coalesced",
                                              "scatter",
                                              "send"};
  if (std::ranges::count(kOperations, op) > 0) return;
  throw std::invalid_argument(
      absl::StrCat("lockstep::IsCall(", Quoted(op),
                   ") would match no call. The operations are ",
                   absl::StrJoin(kOperations, ", ")));
}

}  // namespace internal::inline expect

std::string CallSite::ToString() const {
  internal::Recorder* const recorder = internal::ActiveRecorder();
  if (recorder == nullptr) return "an unknown place";
  auto& texts = internal::ProcessLocal<internal::SiteTexts>();
  const std::scoped_lock lock(texts.mutex);
  if (!texts.by_site.contains(internal_id))
    internal::LookUpSites(internal_id, *recorder, texts.by_site);
  return texts.by_site.at(internal_id);
}

std::ostream& operator<<(std::ostream& out, const CallSite& site) {
  return out << site.ToString();
}

std::ostream& operator<<(std::ostream& out, const LoggedCall& call) {
  // In a printed list, each call gets a line of its own.
  return out << "\n    " << call.op << (call.arguments.empty() ? "" : " ")
             << call.arguments << " (" << call.bytes << " bytes, in group "
             << internal::Quoted(call.group) << ") in " << call.site;
}

CallLog::CallLog() {
  if (internal::ActiveRecorder() == nullptr) {
    throw std::logic_error(
        "lockstep::CallLog would see no call here. It needs a rank of a test, "
        "and the checker, which --lockstep_check=off turns off");
  }
  internal::AwaitLaunchedGraphs();
  auto& logs = internal::ProcessLocal<internal::LiveCallLogs>();
  const std::scoped_lock lock(logs.mutex);
  logs.unread.try_emplace(this);
  internal::call_observer = internal::AddToCallLogs;
}

CallLog::~CallLog() {
  auto& logs = internal::ProcessLocal<internal::LiveCallLogs>();
  const std::scoped_lock lock(logs.mutex);
  logs.unread.erase(this);
  if (logs.unread.empty()) internal::call_observer = nullptr;
}

const std::vector<LoggedCall>& CallLog::calls() const {
  internal::AwaitLaunchedGraphs();
  auto& logs = internal::ProcessLocal<internal::LiveCallLogs>();
  const std::scoped_lock lock(logs.mutex);
  std::vector<LoggedCall> unread = std::exchange(logs.unread[this], {});
  std::ranges::move(unread, std::back_inserter(calls_));
  return calls_;
}

int64_t CallLog::bytes() const {
  int64_t sum = 0;
  for (const LoggedCall& call : calls()) sum += call.bytes;
  return sum;
}

}  // namespace lockstep
