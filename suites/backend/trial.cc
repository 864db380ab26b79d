#include "suites/backend/trial.h"

#include <utility>

#include "ATen/CPUGeneratorImpl.h"
#include "lockstep/groups/internal/error_text.h"
#include "lockstep/groups/internal/torch_version.h"
#include "lockstep/torch.h"

namespace lockstep::backend_suite {
namespace {

using Reduce = c10d::ReduceOp;
using Tensors = std::vector<at::Tensor>;
using Lists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

constexpr std::string_view kOpNames[] = {"Broadcast",
                                         "AllReduce",
                                         "AllReduceCoalesced",
                                         "Reduce",
                                         "AllGather",
                                         "AllGatherCoalesced",
                                         "AllGatherSingle",
                                         "AllGatherSingleCoalesced",
                                         "Gather",
                                         "GatherSingle",
                                         "Scatter",
                                         "ReduceScatter",
                                         "ReduceScatterSingle",
                                         "ReduceScatterSingleCoalesced",
                                         "AllToAll",
                                         "AllToAllSingle",
                                         "AllToAllUneven",
                                         "SendRecv",
                                         "SendRecvAnySource"};
constexpr std::string_view kReduceNames[] = {"SUM", "AVG",  "PRODUCT", "MIN",
                                             "MAX", "BAND", "BOR",     "BXOR"};
constexpr std::string_view kLayoutNames[] = {"contiguous", "offset", "empty",
                                             "transposed", "mixed",  "gapped"};
constexpr at::ScalarType kDtypes[] = {
    at::kFloat, at::kDouble, at::kHalf,        at::kBFloat16,
    at::kChar,  at::kByte,   at::kShort,       at::kInt,
    at::kLong,  at::kBool,   at::kComplexFloat};

// Memory is first filled with this value, which no result contains. As a bool
// it is true.
constexpr int kUntouched = 125;
constexpr int64_t kRows = 6;
constexpr int64_t kColumns = 3;

bool InPlace(Op op) { return op <= Op::kReduce; }

// Runs one trial on one rank, and owns its tensors. Their values are first
// computed in int64, where a complex number is represented by its real part.
class TrialRunner {
 public:
  TrialRunner(const Trial& trial, c10d::Backend& backend, c10::Device device)
      : trial_(trial), backend_(backend), device_(device) {}

  // Makes the call and waits for it.
  void Run();
  // Describes the first wrong result, or returns "" if all are right.
  std::string Judge() const;

 private:
  struct Placed {
    at::Tensor memory;
    at::Tensor expected;  // Undefined if any contents are acceptable.
  };

  at::Tensor Values(int rank, int part, int64_t rows = kRows) const;
  at::Tensor Reduced(int part) const;
  Tensors ByRank(const std::function<at::Tensor(int)>& make) const;

  at::Tensor Cast(const at::Tensor& values, int power) const;
  at::Tensor Place(Layout layout, const at::Tensor& before,
                   const at::Tensor& after);
  at::Tensor Input(const at::Tensor& values);
  at::Tensor Output(const at::Tensor& result);
  at::Tensor Both(const at::Tensor& values, const at::Tensor& result);

  WorkPtr StartInPlace();
  WorkPtr StartGather();
  WorkPtr StartScatter();
  WorkPtr StartAllToAll();
  void Ring();

  const Trial& trial_;
  c10d::Backend& backend_;
  const c10::Device device_;
  const int rank_ = backend_.getRank();
  const int size_ = backend_.getSize();
  const int root_ = size_ - 1;
  std::vector<Placed> placed_;
  int wrong_source_ = -1;
};

// With 4 ranks, every result fits an int8 and is exact in a bfloat16.
at::Tensor TrialRunner::Values(int rank, int part, int64_t rows) const {
  const bool flags = trial_.dtype == at::kBool;
  const bool product = trial_.reduce == Reduce::PRODUCT;
  const int64_t scale = trial_.reduce == Reduce::AVG && !flags ? size_ : 1;
  return scale *
         at::randint(flags ? 0 : 1,
                     flags     ? 2
                     : product ? 4
                               : 30 / scale,
                     {trial_.input == Layout::kEmpty ? 0 : rows, kColumns},
                     at::detail::createCPUGenerator(1 + 64 * rank + part),
                     at::kLong);
}

at::Tensor TrialRunner::Reduced(int part) const {
  at::Tensor result = Values(0, part);
  for (int rank = 1; rank < size_; ++rank) {
    const at::Tensor next = Values(rank, part);
    switch (trial_.reduce) {
      case Reduce::PRODUCT:
        result *= next;
        break;
      case Reduce::MIN:
        result = result.minimum(next);
        break;
      case Reduce::MAX:
        result = result.maximum(next);
        break;
      case Reduce::BAND:
        result.bitwise_and_(next);
        break;
      case Reduce::BOR:
        result.bitwise_or_(next);
        break;
      case Reduce::BXOR:
        result.bitwise_xor_(next);
        break;
      default:
        result += next;
    }
  }
  return trial_.reduce == Reduce::AVG && trial_.dtype != at::kBool
             ? result.floor_divide(size_)
             : result;
}

Tensors TrialRunner::ByRank(const std::function<at::Tensor(int)>& make) const {
  Tensors tensors;
  for (int rank = 0; rank < size_; ++rank) tensors.push_back(make(rank));
  return tensors;
}

at::Tensor TrialRunner::Cast(const at::Tensor& values, int power) const {
  at::Tensor cast = values.to(device_, trial_.dtype, false, /*copy=*/true);
  for (int i = 0; i < power && cast.is_complex(); ++i) {
    cast *= c10::complex<double>(1, 2);
  }
  return cast;
}

at::Tensor TrialRunner::Place(Layout layout, const at::Tensor& before,
                              const at::Tensor& after) {
  if (layout == Layout::kMixed && rank_ % 2 == 1) layout = Layout::kTransposed;
  const int64_t rows = before.size(0);
  const int64_t count = before.numel();
  const auto view = [&](const at::Tensor& memory) {
    switch (layout) {
      case Layout::kOffset:
        return memory.as_strided(before.sizes(), {kColumns, 1}, 1);
      case Layout::kTransposed:
        return memory.as_strided(before.sizes(), {1, rows});
      case Layout::kGapped:
        return memory.as_strided(before.sizes(), {2 * kColumns, 2});
      default:
        return memory.view(before.sizes());
    }
  };
  const bool padded = layout == Layout::kOffset || layout == Layout::kGapped;
  const at::Tensor memory = Cast(
      at::full({padded ? 2 * count + 2 : count}, kUntouched, at::kLong), 0);
  view(memory).copy_(before);
  Placed& placed = placed_.emplace_back(memory);
  if (after.defined()) view(placed.expected = memory.clone()).copy_(after);
  return view(memory);
}

at::Tensor TrialRunner::Input(const at::Tensor& values) {
  return Place(trial_.input, Cast(values, 1), Cast(values, 1));
}

at::Tensor TrialRunner::Output(const at::Tensor& result) {
  const int power = trial_.reduce == Reduce::PRODUCT ? size_ : 1;
  return Place(trial_.output, Cast(at::full_like(result, kUntouched), 0),
               Cast(result, power));
}

at::Tensor TrialRunner::Both(const at::Tensor& values,
                             const at::Tensor& result) {
  const int power = trial_.reduce == Reduce::PRODUCT ? size_ : 1;
  return Place(trial_.input, Cast(values, 1),
               result.defined() ? Cast(result, power) : result);
}

WorkPtr TrialRunner::StartInPlace() {
  const at::Tensor own = Values(rank_, 0);
  if (trial_.op == Op::kBroadcast) {
    Tensors tensors = {Both(own, Values(root_, 0))};
    return backend_.broadcast(tensors, {.rootRank = root_});
  }
  if (trial_.op == Op::kReduce) {
    Tensors tensors = {Both(own, rank_ == root_ ? Reduced(0) : at::Tensor())};
    return backend_.reduce(tensors,
                           {.reduceOp = trial_.reduce, .rootRank = root_});
  }
  Tensors tensors = {Both(own, Reduced(0))};
  if (trial_.op == Op::kAllReduce) {
    return backend_.allreduce(tensors, {.reduceOp = trial_.reduce});
  }
  tensors.push_back(Both(Values(rank_, 1), Reduced(1)));
  return backend_.allreduce_coalesced(tensors, {{.reduceOp = trial_.reduce}});
}

WorkPtr TrialRunner::StartGather() {
  const auto list = [&] {
    return ByRank([&](int rank) { return Output(Values(rank, 0)); });
  };
  const auto flat = [&](int part) {
    return Output(
        at::cat(ByRank([&](int rank) { return Values(rank, part); })));
  };
  Tensors inputs = {Input(Values(rank_, 0))};
  Lists lists;
  Tensors outputs;
  switch (trial_.op) {
    case Op::kAllGather:
      return backend_.allgather(lists = {list()}, inputs);
    case Op::kAllGatherCoalesced:
      inputs.push_back(Input(Values(rank_, 1)));
      for (int rank = 0; rank < size_; ++rank) {
        lists.push_back({Output(Values(rank, 0)), Output(Values(rank, 1))});
      }
      return backend_.allgather_coalesced(lists, inputs);
    case Op::kAllGatherSingle:
      return backend_._allgather_base(outputs.emplace_back(flat(0)), inputs[0]);
    case Op::kAllGatherSingleCoalesced:
      inputs.push_back(Input(Values(rank_, 1)));
      outputs = {flat(0), flat(1)};
      return backend_.allgather_into_tensor_coalesced(outputs, inputs);
    case Op::kGather:
      if (rank_ == root_) lists = {list()};
      return backend_.gather(lists, inputs, {.rootRank = root_});
    default:
#if LOCKSTEP_TORCH_AT_LEAST(2, 14)
      outputs = {rank_ == root_ ? flat(0) : inputs[0].new_empty({0})};
      return backend_.gather_single(outputs[0], inputs[0], {.rootRank = root_});
#else
      TORCH_CHECK(false, "this LibTorch has no gather_single()");
#endif
  }
}

WorkPtr TrialRunner::StartScatter() {
  const auto parts = [&] {
    return ByRank([&](int rank) { return Input(Values(rank_, rank)); });
  };
  const auto flat = [&](int first) {
    return Input(
        at::cat(ByRank([&](int rank) { return Values(rank_, first + rank); })));
  };
  Lists lists;
  if (trial_.op == Op::kScatter) {
    Tensors outputs = {Output(Values(root_, rank_))};
    if (rank_ == root_) lists = {parts()};
    return backend_.scatter(outputs, lists, {.rootRank = root_});
  }
  const c10d::ReduceScatterOptions options{.reduceOp = trial_.reduce};
  Tensors outputs = {Output(Reduced(rank_))};
  if (trial_.op == Op::kReduceScatter) {
    return backend_.reduce_scatter(outputs, lists = {parts()}, options);
  }
  Tensors inputs = {flat(0)};
  if (trial_.op == Op::kReduceScatterSingle) {
    return backend_._reduce_scatter_base(outputs[0], inputs[0], options);
  }
  inputs.push_back(flat(size_));
  outputs.push_back(Output(Reduced(size_ + rank_)));
  return backend_.reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr TrialRunner::StartAllToAll() {
  const bool uneven = trial_.op == Op::kAllToAllUneven;
  const auto part = [&](int from, int to) {
    return Values(from, to, kRows + (uneven ? (from + 2 * to) % 3 : 0));
  };
  Tensors given = ByRank([&](int rank) { return part(rank_, rank); });
  Tensors taken = ByRank([&](int rank) { return part(rank, rank_); });
  if (trial_.op == Op::kAllToAll) {
    for (at::Tensor& each : given) each = Input(each);
    for (at::Tensor& each : taken) each = Output(each);
    return backend_.alltoall(taken, given);
  }
  std::vector<int64_t> input_splits;
  std::vector<int64_t> output_splits;
  for (int rank = 0; rank < size_ && uneven; ++rank) {
    input_splits.push_back(given[rank].size(0));
    output_splits.push_back(taken[rank].size(0));
  }
  at::Tensor input = Input(at::cat(given));
  at::Tensor output = Output(at::cat(taken));
  return backend_.alltoall_base(output, input, output_splits, input_splits);
}

// Rank 0 sends first, so this needs no buffering in the backend.
void TrialRunner::Ring() {
  const int previous = (rank_ + size_ - 1) % size_;
  Tensors input = {Input(Values(rank_, 0))};
  Tensors output = {Output(Values(previous, 0))};
  const auto send = [&] {
    backend_.send(input, (rank_ + 1) % size_, 0)->wait();
  };
  if (rank_ == 0) send();
  if (trial_.op == Op::kSendRecv) {
    backend_.recv(output, previous, 0)->wait();
  } else {
    const WorkPtr work = backend_.recvAnysource(output, 0);
    work->wait();
    if (work->sourceRank() != previous) wrong_source_ = work->sourceRank();
  }
  if (rank_ != 0) send();
}

void TrialRunner::Run() {
  const Op op = trial_.op;
  if (op >= Op::kSendRecv) return Ring();
  const WorkPtr work = InPlace(op)          ? StartInPlace()
                       : op < Op::kScatter  ? StartGather()
                       : op < Op::kAllToAll ? StartScatter()
                                            : StartAllToAll();
  if (work) work->wait();
}

std::string TrialRunner::Judge() const {
  if (wrong_source_ >= 0) return c10::str("sourceRank() is ", wrong_source_);
  for (const auto& [memory, expected] : placed_) {
    if (!expected.defined()) continue;
    // A bool that is neither 0 nor 1 can be detected only as a byte.
    const auto dtype = memory.dtype() == at::kBool ? at::kByte : trial_.dtype;
    if (memory.view(dtype).equal(expected.view(dtype))) continue;
    return c10::str("memory that should hold ",
                    testing::PrintToString(expected.view(dtype)), " holds ",
                    testing::PrintToString(memory.view(dtype)));
  }
  return "";
}

}  // namespace

bool Reduces(Op op) {
  return (op >= Op::kAllReduce && op <= Op::kReduce) ||
         (op >= Op::kReduceScatter && op <= Op::kReduceScatterSingleCoalesced);
}

std::string_view NameOf(Op op) { return kOpNames[static_cast<int>(op)]; }

std::string_view NameOf(Outcome outcome) {
  constexpr std::string_view kNames[] = {"right", "refused", "wrong",
                                         "untried"};
  return kNames[static_cast<int>(outcome)];
}

void PrintTo(const Trial& trial, std::ostream* out) {
  *out << NameOf(trial.op) << " of " << c10::getDtypeNames(trial.dtype).first;
  if (Reduces(trial.op)) *out << " by " << kReduceNames[trial.reduce];
  *out << ", " << kLayoutNames[static_cast<int>(trial.input)] << " to "
       << kLayoutNames[static_cast<int>(trial.output)];
}

std::vector<Op> AllOps() {
  std::vector<Op> ops;
  ops.reserve(std::size(kOpNames));
  for (size_t i = 0; i < std::size(kOpNames); ++i) {
    ops.push_back(static_cast<Op>(i));
  }
  return ops;
}

std::vector<Trial> TrialsOf(Op op) {
  std::vector<std::pair<Layout, Layout>> layouts;
  for (size_t i = 0; i < std::size(kLayoutNames); ++i) {
    const auto layout = static_cast<Layout>(i);
    layouts.emplace_back(layout, layout);
    if (layout < Layout::kTransposed || InPlace(op) || op >= Op::kSendRecv)
      continue;
    layouts.emplace_back(layout, Layout::kContiguous);
    layouts.emplace_back(Layout::kContiguous, layout);
  }
  std::vector<Trial> trials;
  for (const auto& [input, output] : layouts) {
    const bool plain = input == Layout::kContiguous && output == input;
    for (const at::ScalarType dtype : kDtypes) {
      const bool all =
          Reduces(op) && (plain || dtype == at::kFloat || dtype == at::kInt);
      for (size_t i = 0; i < (all ? std::size(kReduceNames) : 1); ++i) {
        trials.push_back(
            {op, dtype, static_cast<Reduce::RedOpType>(i), input, output});
      }
    }
  }
  return trials;
}

Result Try(const Trial& trial, c10d::Backend& backend, c10::Device device) {
  TrialRunner runner(trial, backend, device);
  try {
    runner.Run();
  } catch (const std::exception& error) {
    return {Outcome::kRefused, internal::MessageWithoutStack(error)};
  }
  std::string detail = runner.Judge();
  return {detail.empty() ? Outcome::kRight : Outcome::kWrong,
          std::move(detail)};
}

}  // namespace lockstep::backend_suite
