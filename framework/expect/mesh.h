// Arranges the ranks on a grid, with a process group along each axis.
//
//   const lockstep::Mesh mesh({{"dp", 2}, {"tp", 3}});  // In a world of 6.
//   mesh.group("tp");       // On rank 4, the group of the ranks 3, 4 and 5.
//   mesh.group("dp");       // On rank 4, that of the ranks 1 and 4.
//   mesh.coordinate("dp");  // On rank 4, it is 1.

#ifndef LOCKSTEP_EXPECT_MESH_H_
#define LOCKSTEP_EXPECT_MESH_H_

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"

namespace lockstep {

// The last axis varies fastest. The groups are on the case's backend, and
// reports call each by the name of its axis. The methods do not communicate,
// and throw std::invalid_argument for a name that no axis has.
class Mesh {
 public:
  struct Axis {
    template <std::integral Size>
    Axis(std::string axis_name, Size axis_size)
        : name(std::move(axis_name)), size(static_cast<int64_t>(axis_size)) {}

    std::string name;
    int64_t size;  // One axis may have -1, which takes the remaining ranks.
  };

  // Every rank must make the same call, which blocks until all have. Throws
  // std::invalid_argument unless the names differ, and the product of the sizes
  // is WorldSize().
  explicit Mesh(std::vector<Axis> axes);
  Mesh(std::initializer_list<Axis> axes) : Mesh(std::vector<Axis>(axes)) {}

  // The group of the ranks that differ from this one only along `axis`.
  const c10::intrusive_ptr<c10d::ProcessGroup>& group(
      std::string_view axis) const {
    return groups_[IndexOf(axis)];
  }
  // Those ranks as ranks of the world, in the order of their coordinates.
  const std::vector<int>& ranks(std::string_view axis) const {
    return ranks_[IndexOf(axis)];
  }
  int size(std::string_view axis) const {
    return static_cast<int>(axes_[IndexOf(axis)].size);
  }

  // This rank's place along `axis`, which is also its rank in that group.
  int coordinate(std::string_view axis) const {
    return coordinates_[IndexOf(axis)];
  }
  // Its place along each axis, in the order of the axes.
  const std::vector<int>& coordinates() const { return coordinates_; }

 private:
  size_t IndexOf(std::string_view axis) const;

  // Each has an entry for each axis.
  std::vector<Axis> axes_;
  std::vector<int> coordinates_;
  std::vector<std::vector<int>> ranks_;
  std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> groups_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_EXPECT_MESH_H_
