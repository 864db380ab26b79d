// Marks exceptions that only repeat a failure.

#ifndef LOCKSTEP_INTERNAL_BASE_ALREADY_REPORTED_H_
#define LOCKSTEP_INTERNAL_BASE_ALREADY_REPORTED_H_

namespace lockstep::internal::inline base {

// A base class for an exception that is thrown after the running test has been
// failed for the same reason. If it escapes, the report leaves it out.
struct AlreadyReported {};

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_ALREADY_REPORTED_H_
