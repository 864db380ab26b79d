#include "lockstep/expect/rank_values.h"

#include <vector>

#include "lockstep/torch.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

int64_t CountDifferent(const at::Tensor& tensor) {
  return std::get<0>(at::_unique(tensor.cpu().to(at::kDouble))).numel();
}

DIST_TEST(RankValues, HaveExactSumsAndDifferByRankAndPosition,
          World(1, 2, 3, 11).Backends(Backend::kGloo, Backend::kNccl)) {
  for (const at::ScalarType dtype :
       {at::kChar, at::kByte, at::kBFloat16, at::kHalf, at::kInt, at::kFloat,
        at::kDouble}) {
    SCOPED_TRACE(dtype);
    std::vector<at::Tensor> all(WorldSize());
    for (int rank = 0; rank < WorldSize(); ++rank)
      all[rank] = RankValues({300}, dtype, rank).to(at::kDouble);
    const at::Tensor table = at::stack(all);
    EXPECT_TRUE(std::get<0>(table.sort(0)).diff(1, 0).ne(0).all().item<bool>())
        << "by rank";
    EXPECT_TRUE(table.diff(1, 1).ne(0).all().item<bool>()) << "by position";

    std::vector<at::Tensor> values = {RankValues({300}, dtype)};
    EXPECT_EQ(values[0].device(), Device());
    Group()->allreduce(values)->wait();
    EXPECT_THAT(values[0].to(at::kDouble), TensorEq(table.sum(0)));
    EXPECT_THAT(values[0], TensorEq(SumOfRankValues({300}, dtype)));
  }
}

DIST_TEST(RankValues, AllDifferWhereThereIsRoom, World(2).NoGroup()) {
  EXPECT_EQ(CountDifferent(at::stack(
                {RankValues({40, 50}, {}, 0), RankValues({40, 50}, {}, 1)})),
            4000);
  EXPECT_THAT(RankValues({4}, {}, 1), TensorEq(SumOfRankValues({4}, {}, {1})));
  EXPECT_THAT(RankValues({4}, {}, 1),
              Not(TensorEq(RankValues({4}, {}, 1, /*round=*/1))));
  EXPECT_EQ(CountDifferent(at::view_as_real(RankValues({}, at::kComplexFloat))),
            2);
  EXPECT_TRUE(
      RankValues({0}, at::TensorOptions().requires_grad(true)).requires_grad());
}

DIST_TEST(RankValues, RefuseWhatCannotBeExact, World(12).NoGroup()) {
  EXPECT_THAT([] { RankValues({1}, at::kChar); },
              ThrowsMessage<c10::Error>(HasSubstr("no room")));
  EXPECT_THAT([] { RankValues({1}, at::kBool); },
              ThrowsMessage<c10::Error>(HasSubstr("cannot make Bool")));
  EXPECT_THAT([] { RankValues({1}, {}, 12); },
              ThrowsMessage<c10::Error>(HasSubstr("no rank 12")));
}

}  // namespace
}  // namespace lockstep
