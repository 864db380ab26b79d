# shellcheck shell=bash disable=SC2154 # `run` sets the variables.
# The trial of tools/gpu. It starts in an empty folder beside Lockstep's sources.

# With the system's compiler and the CUDA build of LibTorch, as on a GPU machine.
# Without a GPU it gets as far as the skips.
trial_gpu_pack() {
  local cmake libtorch
  cmake=$(conda_prefix cmake)
  libtorch=$(conda_prefix libtorch_cuda cuda common)
  passes "$sources/tools/gpu/pack"
  (($(stat -c %s lockstep-gpu.tar.gz) < 40000000)) || die "the archive has 40 MB or more"
  mkdir "a machine"
  tar -xf lockstep-gpu.tar.gz -C "a machine"
  fails env -i PATH="$cmake/bin:/usr/bin:/bin" LOCKSTEP_LIBTORCH="$libtorch" CUDA_VISIBLE_DEVICES= \
    "a machine/lockstep-gpu/tools/gpu/run.py" --budget 1h
  said "FAILED. No case ran on a GPU. Cases: "
  passes cat gpu-report.txt
  said "Lockstep uses LibTorch 2.10" "nccl_rules_test: " "zoo_test: " "needs 2 GPUs, found 0 (this machine has no GPU"
  ! grep -q "^== Problems" gpu-report.txt || give_up "the report has problems"

  # The model's side of the comparison needs no GPU.
  cd "a machine/lockstep-gpu" || return
  passes build/gpu/suites/nccl_rules_test --gtest_filter='BothReceiveFirst.*:BothSendFirst.*'
  said "PASSED ] 4 tests"
}
