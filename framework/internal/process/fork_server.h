// Starts, signals and reaps processes on behalf of the process that owns it.
//
// The server is a copy of the caller as it was at Start(), or a new run of the
// program, and each child is a copy of the server. So nothing that the caller
// does later, such as starting threads or CUDA, reaches a child. The owner
// sends requests over a channel, and the server reports the end of each child
// there.
//
// Nothing outlives the owner. When it dies, even by SIGKILL, the server kills
// all its descendants, and removes `scratch_dir` and the shared memory in that
// directory's ledger. When the server dies, so do its children. With a keeper,
// so do all processes that they started.

#ifndef LOCKSTEP_INTERNAL_PROCESS_FORK_SERVER_H_
#define LOCKSTEP_INTERNAL_PROCESS_FORK_SERVER_H_

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/ipc/channel.h"
#include "lockstep/internal/process/fork_server_protocol.h"

namespace lockstep::internal::inline process {

// The main function of a child, which must exit or exec. The child leads its
// own process group and reads from /dev/null.
using ChildMain =
    std::function<void(std::string_view argument, Channel channel)>;

// The owner's ends of a child's connections.
struct Child {
  Channel channel;
  Fd output;  // Its stdout and stderr, if piped. Reading does not block.
};

class ForkServer {
 public:
  enum class Parentage {
    kChild,
    // The owner's wait() does not see the server, even if the owner adopts
    // orphans. Use this if the owner may wait until it has no child left.
    // Before Linux 5.3, it has the same effect as kChild.
    kOrphan,
  };

  // A keeper is a process between the owner and the server, which cleans up
  // in the server's place when either of them dies.
  enum class Keeper { kNone, kOne };

  enum class Output {
    kPiped,
    kOwners,  // The owner's stdout and stderr, as they are at StartChild().
  };

  static absl::StatusOr<std::unique_ptr<ForkServer>> Start(
      const ChildMain& child_main, const std::filesystem::path& scratch_dir,
      Parentage parentage = Parentage::kChild, Keeper keeper = Keeper::kNone);

  // Executes the program again with `arguments`, which include its name. Its
  // main() must call ServeIfExecuted(). This function does not wait for that.
  static absl::StatusOr<std::unique_ptr<ForkServer>> StartByExec(
      const std::vector<std::string>& arguments,
      const std::filesystem::path& scratch_dir);

  // Returns only in a process that StartByExec() did not start.
  static void ServeIfExecuted(const ChildMain& child_main);

  ForkServer(const ForkServer&) = delete;
  ForkServer& operator=(const ForkServer&) = delete;
  // Kills what is left, and waits for the end of the server.
  ~ForkServer();

  // Asks the server for a child, and does not wait for it to start. `id` names
  // the child until TakeEnds() has returned its end.
  absl::StatusOr<Child> StartChild(int id, std::string_view argument,
                                   Output output = Output::kPiped);

  // Signals those of the children `ids` that have not ended, in that order. It
  // is safe to call while another thread calls other methods.
  void Signal(absl::Span<const int> ids, int signal);

  // Closes the owner's descriptors. Call it in a fork of the owner that will
  // neither use nor destroy this object.
  void CloseInFork();

  // Returns a file descriptor that is readable when TakeEnds() has something to
  // return.
  int fd() const { return channel_.fd(); }

  // Returns the ends since the last call, or an error if the server is gone.
  // Does not block.
  absl::StatusOr<std::vector<ChildEnd>> TakeEnds();

  // Returns the processes that the server has yet to reap. Once all ends have
  // been taken, those are what the children left behind. Drops the ends not yet
  // taken.
  absl::StatusOr<std::vector<pid_t>> Remaining();

  // Kills all children and all that they started, and waits until they are
  // gone. Drops ends not yet taken. After an error the server is of no use.
  absl::Status KillAll();

 private:
  ForkServer(pid_t pid, Fd orphan, Channel channel,
             Keeper keeper = Keeper::kNone, pid_t between = 0);

  // Sends `request`, and waits for a message of the type `Reply`.
  template <typename Reply>
  absl::StatusOr<Reply> Ask(const to_server::Message& request);

  pid_t pid_;  // The id of the keeper if there is one, or else of the server.
  // The intermediate process that hides the server from our wait(), or 0.
  pid_t between_;
  Keeper keeper_;
  Fd orphan_;  // A pidfd, if the server is not our child.
  Channel channel_;
  bool answers_ = true;
};

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_FORK_SERVER_H_
