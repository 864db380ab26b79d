// Carries a Finding through GoogleTest, whose failures hold only text.
//
// A check such as EXPECT_REPLICATED() must fail as an ordinary assertion does,
// so that ASSERT_ variants, streamed messages and listeners work. It therefore
// fails with a message, and the Finding waits here until the rank's listener
// sees that message.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_FINDING_MESSAGE_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_FINDING_MESSAGE_H_

#include <string>
#include <string_view>

#include "lockstep/check/internal/common/finding.h"

namespace lockstep::internal::inline rank {

// Returns "[lockstep] <kind>: <sentence>" and the lines of the details, and
// keeps the finding for FindingFor(). Its sentence must be a whole one.
std::string FailureMessageFor(const Finding& finding);

// Returns what to send to the supervisor for a failure with this message: the
// finding that the message was made for, or else a plain failed assertion. The
// details include whatever the user or GoogleTest has added to the message.
Finding FindingFor(std::string_view message);

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_FINDING_MESSAGE_H_
