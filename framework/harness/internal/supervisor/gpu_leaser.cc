#include "lockstep/harness/internal/supervisor/gpu_leaser.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/harness/internal/supervisor/processes/interruption.h"
#include "lockstep/harness/internal/supervisor/verdict/policy.h"
#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline supervisor {
namespace {

// The wait has a limit, because the holder of a lease may be stopped or in a
// debugger.
constexpr absl::Duration kLongestWait = absl::Hours(1);

}  // namespace

GpuLeaser::GpuLeaser(const Flags& flags, const Machine& machine,
                     absl::Duration kill_time)
    // On a cluster, the launcher has already assigned the GPUs.
    : file_(flags.cluster ? std::nullopt : flags.gpu_lock),
      gpus_(GpusOf(machine, std::getenv("CUDA_VISIBLE_DEVICES"))),
      kill_time_(kill_time) {}

absl::Status GpuLeaser::LeaseFirst(int count) {
  return Lease({gpus_.begin(),
                gpus_.begin() + std::min<ptrdiff_t>(count, std::ssize(gpus_))},
               count);
}

absl::Status GpuLeaser::Lease(const std::vector<Gpu>& candidates, int count) {
  GiveBack();
  if (!file_ || count == 0) return absl::OkStatus();
  const std::string what = absl::StrCat(count, count == 1 ? " GPU" : " GPUs");
  const absl::Duration start = Uptime();
  const absl::Duration deadline =
      std::min(start + kLongestWait, LatestDeadline(start, kill_time_));
  absl::Duration next_note = start + absl::Milliseconds(200);
  absl::StatusOr<GpuLease> lease =
      GpuLease::Take(*file_, candidates, count, [&] {
        if (Interrupted()) return absl::CancelledError(InterruptionText());
        if (Uptime() >= deadline) {
          return absl::DeadlineExceededError(
              absl::StrFormat("the test was not started, as it waited %.0f s "
                              "for %s that other tests use. Under Bazel, raise "
                              "the target's timeout or lower --local_test_jobs",
                              absl::ToDoubleSeconds(Uptime() - start), what));
        }
        if (Uptime() >= next_note) {
          next_note = Uptime() + absl::Minutes(1);
          absl::PrintF("[ WAITING  ] for %s that other tests use\n", what);
          std::fflush(stdout);
        }
        return absl::OkStatus();
      });
  if (lease.ok()) {
    lease_.emplace(*std::move(lease));
    return absl::OkStatus();
  }
  if (!absl::IsCancelled(lease.status()) &&
      !absl::IsDeadlineExceeded(lease.status())) {
    return absl::UnavailableError(
        absl::StrCat(lease.status().message(),
                     ". Give --lockstep_gpu_lock another file, or off"));
  }
  return lease.status();
}

std::vector<std::pair<std::string, std::string>> GpuLeaser::Variables() const {
  if (!lease_) return {};
  // A test program that a rank runs would otherwise wait for our lease.
  return {{"CUDA_VISIBLE_DEVICES", lease_->names()},
          {"LOCKSTEP_GPU_LOCK", "off"}};
}

}  // namespace lockstep::internal::inline supervisor
