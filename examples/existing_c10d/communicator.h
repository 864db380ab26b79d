// Code as c10d projects have it: it connects by itself, from the variables that
// torchrun sets.

#ifndef EXAMPLES_EXISTING_C10D_COMMUNICATOR_H_
#define EXAMPLES_EXISTING_C10D_COMMUNICATOR_H_

#include "torch/csrc/distributed/c10d/Backend.hpp"

namespace example {

class Communicator {
 public:
  // Blocks until all ranks have come.
  Communicator();

  int rank() const { return backend_->getRank(); }
  int size() const { return backend_->getSize(); }

  // Every rank must make these calls, in the same order.
  at::Tensor Mean(const at::Tensor& values);
  void Barrier();

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
};

}  // namespace example

#endif  // EXAMPLES_EXISTING_C10D_COMMUNICATOR_H_
