#include "server.h"

#include <cstdint>
#include <vector>

#include "lockstep/torch.h"

namespace example {
namespace {

using ::lockstep::Backend;
using ::lockstep::Batch;
using ::lockstep::IsCall;
using ::lockstep::World;

// SameSeed() makes all ranks draw the same weights.
World Serving(int size) {
  return World(size).Backends(Backend::kGloo, Backend::kNcclOnCpu).SameSeed();
}

// Returns the tensors of Weights, in their order.
Batch NewWeights(at::ScalarType dtype = at::kFloat) {
  Batch all = {at::randn({48, 32}), at::randn({96, 32}) / 6,
               at::randn({32, 96}) / 10, at::randn({32}) / 4,
               at::randn({48, 32}) / 6};
  for (at::Tensor& each : all) each = each.to(lockstep::Device(), dtype);
  return all;
}

Decoder DecoderOf(const Batch& all, const Group& group = lockstep::Group()) {
  return {{all[0], all[1], all[2], all[3], all[4]}, group};
}

// The model in one process.
at::Tensor Logits(const Batch& all, const Tokens& tokens) {
  const at::Tensor context =
      all[0].index_select(0, at::tensor(tokens).to(all[0].device())).mean(0);
  const at::Tensor hidden = at::gelu(at::linear(context, all[1]));
  return at::linear(context + at::linear(hidden, all[2], all[3]), all[4]);
}

Tokens Continued(const Batch& all, Tokens tokens, int count) {
  for (int i = 0; i < count; ++i)
    tokens.push_back(Logits(all, tokens).argmax().item<int64_t>());
  return tokens;
}

DIST_TEST(Decoder, GivesTheLogitsOfOneProcess, Serving(3)) {
  const Tokens prompt = {3, 1, 4};
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const Batch weights = NewWeights(dtype);
    EXPECT_OUTPUT_PARITY(DecoderOf(weights).OwnLogits(prompt), weights,
                         [&](const Batch& all) { return Logits(all, prompt); },
                         {.split_dim = 0});
  }
}

DIST_TEST(Decoder, MakesTwoSmallCallsForAToken, Serving(2)) {
  const Decoder decoder = DecoderOf(NewWeights());
  const lockstep::CallLog log;
  decoder.NextToken({1, 2, 3, 4, 5, 6, 7, 8});
  EXPECT_THAT(log.calls(),
              testing::ElementsAre(IsCall("allreduce", testing::Le(128)),
                                   IsCall("allgather", testing::Le(192))));
}

DIST_TEST(Replicas, AnswerEachRequestOnceAsOneProcessDoes, Serving(4)) {
  constexpr int64_t kRequests = 5;
  const lockstep::Mesh mesh({{"dp", 2}, {"tp", 2}});
  const Batch weights = NewWeights();
  std::vector<int64_t> answered;
  {
    Server server(DecoderOf(weights, mesh.group("tp")));
    for (int64_t i = mesh.coordinate("dp");
         i < kRequests && mesh.coordinate("tp") == 0; i += mesh.size("dp")) {
      EXPECT_EQ(server.Submit({i, 7}, 4).get(), Continued(weights, {i, 7}, 4));
      answered.push_back(i);
    }
  }
  EXPECT_PARTITION(answered, kRequests);
}

// Only the first rank's thread reads its queue, so this request is never
// answered. Lockstep says so at once, though each rank has a thread in no call.
DIST_TEST(Server, HangsOnARequestToAnotherRank,
          Serving(2).FailsWith(lockstep::FailureKind::kDeadlock,
                               {"waiting for rank 0", "Server::NextRequest"})) {
  Server server(DecoderOf(NewWeights()));
  server.Submit({1}, 1).get();
  lockstep::Sync();
}

}  // namespace
}  // namespace example
