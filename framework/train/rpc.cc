#include "lockstep/train/rpc.h"

#ifdef USE_RPC

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lockstep/groups/internal/error_text.h"
#include "torch/csrc/distributed/rpc/tensorpipe_agent.h"

namespace lockstep {
namespace {

namespace rpc = torch::distributed::rpc;
using FuturePtr = c10::intrusive_ptr<rpc::JitFuture>;
using Handlers = std::map<std::string, Rpc::Handler>;

constexpr int kThreads = 4;
constexpr float kNoTimeout = 0;

// The agent's own shutdown waits in the store, where it cannot see a peer die.
// So ranks first wait for each other in kAwaitReady calls, which a rank answers
// once it is ready to shut down.
constexpr rpc::MessageType kCall = rpc::SCRIPT_CALL;
constexpr rpc::MessageType kAwaitReady = rpc::CLEANUP_AUTOGRAD_CONTEXT_REQ;

// The payload is `head`, a NUL and the text.
c10::intrusive_ptr<rpc::Message> Pack(rpc::MessageType type,
                                      const std::string& head,
                                      const RpcMessage& message) {
  const std::string payload = head + '\0' + message.text;
  std::vector<at::Tensor> tensors;
  for (const at::Tensor& tensor : message.tensors) {
    TORCH_CHECK(tensor.defined(), "an RPC cannot carry an undefined tensor");
    // Copy the tensor, because the agent reads it later, on another thread.
    tensors.push_back(tensor.detach().cpu().clone());
  }
  return c10::make_intrusive<rpc::Message>(
      std::vector<char>(payload.begin(), payload.end()), std::move(tensors),
      type);
}

std::pair<std::string, RpcMessage> Unpack(const rpc::Message& message) {
  std::pair<std::string, std::string> parts = absl::StrSplit(
      std::string_view(message.payload().data(), message.payload().size()),
      absl::MaxSplits('\0', 1));
  return {std::move(parts.first),
          RpcMessage{std::move(parts.second), message.tensors()}};
}

FuturePtr NewFuture() {
  return c10::make_intrusive<rpc::JitFuture>(at::AnyClassType::get());
}

// The head of a reply is its error message, which is empty on success.
void Reply(rpc::JitFuture& future, const std::string& error,
           const RpcMessage& reply = {}) {
  future.markCompleted(Pack(rpc::SCRIPT_RET, error, reply));
}

// A test's report recognises these words, and treats the error as a consequence
// of a peer's failure and not as the cause.
std::string WhyNoAnswer(const std::string& error) {
  return absl::StrContains(error, "timeout")
             ? error
             : "connection closed by the peer (" + error + ")";
}

class Dispatcher : public rpc::RequestCallback {
 public:
  Dispatcher(Handlers handlers, FuturePtr ready)
      : handlers_(std::move(handlers)), ready_(std::move(ready)) {}

 private:
  FuturePtr processMessage(
      rpc::Message& request,
      std::vector<c10::Stream> /*streams*/) const override {
    FuturePtr future = NewFuture();
    if (request.type() == kAwaitReady) {
      ready_->addCallback([future](rpc::JitFuture& ready) {
        Reply(*future, ready.value().toStringRef());
      });
      return future;
    }
    auto [name, message] = Unpack(request);
    if (!handlers_.contains(name)) {
      Reply(*future, "it has no handler of that name");
      return future;
    }
    try {
      Reply(*future, "", handlers_.at(name)(std::move(message)));
    } catch (const std::exception& exception) {
      Reply(*future, "it threw: " + internal::MessageWithoutStack(exception));
    } catch (...) {
      Reply(*future, "it threw something that is no std::exception");
    }
    return future;
  }

  const Handlers handlers_;
  const FuturePtr ready_;
};

// Makes the agent listen on loopback, unless the user has chosen an interface,
// and returns whether it does. By default it would listen on whatever the
// host's name resolves to. It decides that once for the process.
bool ListensOnLoopback() {
  constexpr char kVariable[] = "TP_SOCKET_IFNAME";
  const bool chosen = !absl::NullSafeStringView(std::getenv(kVariable)).empty();
  if (!chosen) setenv(kVariable, "lo", /*replace=*/1);
  // The address includes a port, as in "127.0.0.1:0".
  const std::string& address = rpc::TensorPipeAgent::guessAddress();
  if (!chosen) unsetenv(kVariable);
  return address.starts_with("127.") || address.starts_with("[::1]");
}

void RequireReachable(c10d::Store& store, int rank, int world_size) {
  char host[HOST_NAME_MAX + 1] = {};
  gethostname(host, HOST_NAME_MAX);
  store.set(absl::StrCat("host/", rank), host);
  if (!ListensOnLoopback()) return;
  for (int peer = 0; peer < world_size; ++peer) {
    TORCH_CHECK(store.get_to_str(absl::StrCat("host/", peer)) == host,
                "RPC listens on loopback, but rank ", peer,
                " is on another host. Set TP_SOCKET_IFNAME to the interface "
                "that reaches it");
  }
}

}  // namespace

class Rpc::Agent {
 public:
  Agent(const c10::intrusive_ptr<c10d::Store>& common, int rank, int world_size,
        Handlers handlers, absl::Duration timeout)
      : rank_(rank), world_size_(world_size), timeout_(Seconds(timeout)) {
    TORCH_CHECK(
        common && rank >= 0 && rank < world_size &&
            timeout > absl::ZeroDuration(),
        "Rpc needs a store, a rank within its world and a positive timeout");
    // Keys are never removed from a store, so each new agent of a rank takes
    // the next number as its prefix.
    const int64_t number =
        common->add(absl::StrCat("lockstep-rpc/agents/", rank), 1);
    const auto store = c10::make_intrusive<c10d::PrefixStore>(
        absl::StrCat("lockstep-rpc/", number), common);
    RequireReachable(*store, rank, world_size);
    agent_ = std::make_shared<rpc::TensorPipeAgent>(
        store, absl::StrCat("rank", rank), static_cast<rpc::worker_id_t>(rank),
        world_size,
        rpc::TensorPipeRpcBackendOptions(
            kThreads, std::vector<std::string>{"uv"},
            std::vector<std::string>{"basic"}, timeout_, ""),
        std::unordered_map<std::string, rpc::DeviceMap>(),
        std::vector<c10::Device>(),
        std::make_unique<Dispatcher>(std::move(handlers), ready_));
    agent_->start();
  }

  ~Agent() { agent_->shutdown(); }

  std::future<RpcMessage> Call(int rank, const std::string& name,
                               const RpcMessage& request) {
    TORCH_CHECK(!shut_down_, "Rpc::Call() after Shutdown()");
    TORCH_CHECK(rank >= 0 && rank < world_size_, "there is no rank ", rank,
                " to call among ", world_size_);
    return Send(
        rank, Pack(kCall, name, request), timeout_,
        absl::StrCat("the call of \"", name, "\" on rank ", rank, " failed: "));
  }

  void Shutdown() {
    if (shut_down_) return;
    std::unique_lock lock(mutex_);
    none_pending_.wait(lock, [&] { return pending_ == 0; });
    lock.unlock();

    // Rank 0 is ready once all others are, and tells them if one is gone.
    if (rank_ != 0) ready_->markCompleted(std::string());
    const std::string problem =
        AwaitReady(rank_ == 0 ? 1 : 0, rank_ == 0 ? world_size_ : 1);
    if (rank_ == 0) ready_->markCompleted(problem);
    // This also drains the calls that handlers have made since.
    if (problem.empty()) agent_->join(/*shutdown=*/true);
    shut_down_ = true;
    agent_->shutdown();
    if (!problem.empty()) throw RpcError(problem);
  }

 private:
  // The agent holds milliseconds in 32 bits.
  static float Seconds(absl::Duration timeout) {
    return timeout > absl::Hours(500)
               ? kNoTimeout
               : static_cast<float>(absl::ToDoubleSeconds(
                     std::max(timeout, absl::Milliseconds(2))));
  }

  std::future<RpcMessage> Send(int rank,
                               c10::intrusive_ptr<rpc::Message> request,
                               float timeout, std::string failure) {
    const FuturePtr sent =
        agent_->send(agent_->getWorkerInfo(static_cast<rpc::worker_id_t>(rank)),
                     std::move(request), timeout);
    const auto promise = std::make_shared<std::promise<RpcMessage>>();
    std::future<RpcMessage> future = promise->get_future();
    Count(1);
    sent->addCallback(
        [this, promise, failure = std::move(failure)](rpc::JitFuture& done) {
          auto [error, reply] =
              done.hasError()
                  ? std::pair(WhyNoAnswer(done.tryRetrieveErrorMessage()),
                              RpcMessage())
                  : Unpack(*done.value().toCustomClass<rpc::Message>());
          if (error.empty()) {
            promise->set_value(std::move(reply));
          } else {
            promise->set_exception(
                std::make_exception_ptr(RpcError(failure + error)));
          }
          Count(-1);
        });
    return future;
  }

  // Waits until the ranks in [first, end) are ready to shut down. Returns the
  // first error message, or an empty string.
  std::string AwaitReady(int first, int end) {
    std::vector<std::future<RpcMessage>> answers;
    for (int rank = first; rank < end; ++rank) {
      answers.push_back(
          Send(rank, Pack(kAwaitReady, "", {}), kNoTimeout,
               absl::StrCat("RPC did not shut down with rank ", rank, ": ")));
    }
    std::string problem;
    for (std::future<RpcMessage>& answer : answers) {
      try {
        answer.get();
      } catch (const RpcError& error) {
        if (problem.empty()) problem = error.what();
      }
    }
    return problem;
  }

  void Count(int change) {
    const std::scoped_lock lock(mutex_);
    pending_ += change;
    if (pending_ == 0) none_pending_.notify_all();
  }

  const int rank_;
  const int world_size_;
  const float timeout_;
  const FuturePtr ready_ =
      c10::make_intrusive<rpc::JitFuture>(at::StringType::get());
  std::mutex mutex_;
  std::condition_variable none_pending_;
  int pending_ = 0;
  std::atomic<bool> shut_down_ = false;
  std::shared_ptr<rpc::TensorPipeAgent> agent_;
};

}  // namespace lockstep

#else  // USE_RPC

namespace lockstep {

class Rpc::Agent {
 public:
  template <typename... Arguments>
  explicit Agent(const Arguments&... /*arguments*/) {
    Shutdown();
  }
  template <typename... Arguments>
  std::future<RpcMessage> Call(const Arguments&... /*arguments*/) {
    Shutdown();
  }
  [[noreturn]] void Shutdown() {
    throw RpcError("this LibTorch was built without RPC");
  }
};

}  // namespace lockstep

#endif  // USE_RPC

namespace lockstep {

Rpc::Rpc(const c10::intrusive_ptr<c10d::Store>& store, int rank, int world_size,
         std::map<std::string, Handler> handlers, absl::Duration timeout)
    : agent_(std::make_unique<Agent>(store, rank, world_size,
                                     std::move(handlers), timeout)) {}

Rpc::~Rpc() = default;

std::future<RpcMessage> Rpc::Call(int rank, const std::string& name,
                                  const RpcMessage& request) {
  return agent_->Call(rank, name, request);
}

void Rpc::Shutdown() { agent_->Shutdown(); }

}  // namespace lockstep
