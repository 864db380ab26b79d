#include "lockstep/check/internal/supervisor/nccl/rules.h"

#include <algorithm>
#include <memory>
#include <variant>

#include "absl/functional/overload.h"
#include "lockstep/check/scopes.h"

namespace lockstep::internal::inline nccl {

void NcclRules::Apply(int rank, const NcclEvent& event) {
  const auto join = [&](const nccl_event::Join& group) {
    if (std::ranges::all_of(group.ranks, [&](int i) { return IsRank(i); }))
      groups_[group.group] = group;
  };
  const auto issue = [&](const nccl_event::Issue& issued) {
    const Call& call = issued.call;
    if (!HasValidPeer(call)) return;
    if (!call.batched) return Issue(rank, issued.thread, {call}, issued.rivals);
    batches_[{rank, call.group}].push_back(call);
  };
  const auto replay = [&](const nccl_event::Replay& replayed) {
    Replay(rank, replayed.call);
  };
  const auto end_batch = [&](const nccl_event::EndBatch& end) {
    if (const auto batch = batches_.extract({rank, end.group}))
      Issue(rank, end.thread, std::move(batch.mapped()));
  };
  const auto await = [&](const nccl_event::Await& awaited) {
    for (StreamModel& model : models_) model.Await(rank, awaited);
  };
  const auto await_group = [&](const nccl_event::AwaitGroup& all) {
    for (StreamModel& model : models_)
      model.AwaitAll(rank, all.thread, all.group);
  };
  const auto withdraw = [&](const nccl_event::Withdraw& call) {
    Withdraw(rank, call.serial);
  };
  const auto give_up = [&](const nccl_event::GiveUp& of) {
    if (!given_up_.emplace(rank, of.group).second) return;
    for (StreamModel& model : models_) {
      model.Excuse(of.group);
      model.ForgetWaits(rank);
    }
  };
  const auto finish = [&](const nccl_event::Finish& finished) {
    announced_[rank] = {.none = true, .replays = finished.replays_may_follow};
    for (StreamModel& model : models_)
      model.AwaitAll(rank, finished.thread, std::nullopt);
  };
  std::visit(absl::Overload(join, issue, replay, end_batch, await, await_group,
                            withdraw, give_up, finish),
             event);
}

const nccl_event::Join* NcclRules::GroupOf(int rank, uint64_t group) const {
  const auto found = groups_.find(group);
  return found == groups_.end() || given_up_.contains({rank, group})
             ? nullptr
             : &found->second;
}

void NcclRules::Issue(int rank, int thread, std::vector<Call> calls,
                      std::vector<int> rivals) {
  const nccl_event::Join* const group =
      calls.empty() ? nullptr : GroupOf(rank, calls[0].group);
  if (group == nullptr) return;
  announced_[rank] = {};
  if (!rivals.empty() && models_.size() == kLazyRivals) {
    for (const int model : {kLazyModel, kEagerModel})
      models_.push_back(models_[model].WithRivalsFirst());
  }
  const bool exempt = std::ranges::any_of(calls, [](const Call& call) {
    return Has(call.allowed, Kind::kDeadlock);
  });
  const auto operation = std::make_shared<const Operation>(Operation{
      rank, thread, ++operations_, std::move(calls), {}, std::move(rivals)});
  for (StreamModel& model : models_) model.Issue(operation, *group, exempt);
}

void NcclRules::Replay(int rank, const Call& call) {
  const nccl_event::Join* const group = GroupOf(rank, call.group);
  if (group == nullptr || !HasValidPeer(call)) return;
  const auto operation = std::make_shared<const Operation>(
      Operation{rank, 0, ++operations_, {call}});
  for (StreamModel& model : models_) model.Replay(operation, *group);
}

void NcclRules::Withdraw(int rank, int64_t serial) {
  for (auto& [key, calls] : batches_) {
    if (key.first == rank && !calls.empty() && calls.back().serial == serial)
      return calls.pop_back();
  }
  for (StreamModel& model : models_) model.Withdraw(rank, serial);
}

void NcclRules::EnterBarrier(int rank, int thread, std::string name,
                             const std::vector<int>& ranks) {
  const auto barrier = std::make_shared<const Operation>(
      Operation{rank, thread, ++operations_, {}, std::move(name)});
  for (StreamModel& model : models_) model.EnterBarrier(barrier, ranks);
}

void NcclRules::OpenBarriers(const std::vector<int>& ranks) {
  for (StreamModel& model : models_) model.OpenBarriers(ranks);
}

void NcclRules::NoteLostMember(uint64_t group) {
  for (StreamModel& model : models_) model.Excuse(group);
}

bool NcclRules::Advance() {
  for (StreamModel& model : models_) model.Advance();
  return !groups_.empty() &&
         (!std::ranges::all_of(models_, &StreamModel::IsIdle) ||
          models_[kEagerModel].mixed_batching().has_value());
}

std::vector<Hang> NcclRules::HangsByMode(const std::vector<FutureCalls>& future,
                                         int lazy_model,
                                         int eager_model) const {
  std::optional<Hang> lazy = models_[lazy_model].FindHang(future);
  std::optional<Hang> eager = models_[eager_model].FindHang(future);
  if (std::optional<Hang> mixed = models_[eager_model].mixed_batching()) {
    mixed->certain = lazy && lazy->certain;
    lazy = std::move(mixed);
  }
  if (lazy && eager && lazy->rule == eager->rule &&
      lazy->certain == eager->certain) {
    return {*std::move(lazy)};
  }

  std::vector<Hang> hangs;
  const auto add = [&](const Hang& found, NcclMode mode, int other_model) {
    Hang& hang = hangs.emplace_back(found);
    hang.mode = mode;
    hang.only_in_mode =
        !(lazy && eager) &&
        std::ranges::all_of(hang.operations, [&](const OperationPtr& each) {
          return models_[other_model].HasEnded(*each);
        });
  };
  if (lazy) add(*lazy, NcclMode::kLazy, eager_model);
  if (eager) add(*eager, NcclMode::kEager, lazy_model);
  return hangs;
}

std::vector<Hang> NcclRules::FindHangs(std::vector<FutureCalls> future) const {
  for (size_t rank = 0; rank < future.size(); ++rank) {
    if (future[rank].none || !announced_[rank].none) continue;
    future[rank].none = true;
    future[rank].replays = announced_[rank].replays;
  }
  std::vector<Hang> hangs = HangsByMode(future, kLazyModel, kEagerModel);
  if (hangs.size() == 1 && hangs[0].mode == NcclMode::kLazyAndEager)
    return hangs;
  if (std::optional<Hang> order = models_[kOrderModel].FindHang(future))
    hangs.insert(hangs.begin(), *std::move(order));
  if (hangs.empty() && models_.size() > kLazyRivals) {
    hangs = HangsByMode(future, kLazyRivals, kEagerRivals);
    for (Hang& hang : hangs) {
      hang.rule = Rule::kUnorderedThreads;
      hang.certain = false;
    }
  }
  // A hang of first calls goes last, because a warm-up would only replace it
  // with the other.
  std::ranges::stable_partition(hangs, [](const Hang& hang) {
    return hang.rule != Rule::kFirstTransferBlocksHost &&
           hang.rule != Rule::kFirstUseNeedsAll;
  });
  return hangs;
}

}  // namespace lockstep::internal::inline nccl
