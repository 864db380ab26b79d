// Reads environment variables, and remembers the first error in them.

#ifndef LOCKSTEP_CLUSTER_INTERNAL_VARIABLES_H_
#define LOCKSTEP_CLUSTER_INTERNAL_VARIABLES_H_

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "lockstep/cluster/cluster.h"

namespace lockstep::internal::inline cluster {

// A value, with the name of the variable that gave it.
template <typename T>
struct Named {
  std::string name;
  T value;
};
using Number = std::optional<Named<int>>;

class VariableReader {
 public:
  using Names = std::initializer_list<std::string_view>;

  explicit VariableReader(const EnvironmentVariables& variables)
      : variables_(variables) {}

  // Each of these reads the first of `names` that is set.
  bool Has(Names names) const { return Text(names).has_value(); }
  std::optional<Named<std::string>> Text(Names names) const;
  std::optional<Named<int64_t>> InRange(Names names, int64_t least,
                                        int64_t most);
  Number Index(Names names) { return From(0, names); }
  Number Count(Names names) { return From(1, names); }
  bool Flag(std::string_view name);

  // These report an error only if both numbers are present.
  void RequireBelow(const Number& small, const Number& large);
  void RequireAtMost(const Number& small, const Number& large);

  void AddError(std::string_view message);
  const absl::Status& status() const { return status_; }

 private:
  Number From(int least, Names names);

  const EnvironmentVariables& variables_;
  absl::Status status_;
};

// The values that a launcher provides, before they are validated.
struct Placement {
  Number rank;
  Number world_size;
  Number local_rank;
  Number local_world_size;
  Number node_rank;
  Number nodes;
  // The defaults for MASTER_ADDR and MASTER_PORT.
  std::optional<std::string> address;
  std::optional<int> port;
};

// Returns a text such as "RANK=3".
std::string Show(const Named<int>& number);

}  // namespace lockstep::internal::inline cluster

#endif  // LOCKSTEP_CLUSTER_INTERNAL_VARIABLES_H_
