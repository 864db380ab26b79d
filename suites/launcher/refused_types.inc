// A line that ends in a comment must not compile, and its error must say what
// the comment does. No two use one type, as a template fails only once.

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string_view>

#include "lockstep/launch/launcher.h"
#include "lockstep/launch/snapshot.h"
#include "torch/nn/modules/linear.h"

using lockstep::Worker;

struct WithPointer { int count; char* text; };
struct WithReference { const int& count; };
struct WithArray { int counts[2]; };
struct Base { int count; };
struct Derived : Base { int more; };
struct Rows : std::vector<int> { Rows() {} int id; };
template <typename T> struct Tagged : std::vector<T> { int id; };
using Ordered = std::set<int, bool (*)(int, int)>;
class WithPrivate { int count_ = 0; };

template <typename T>
void Take(const Worker&, T) {}

void Refused(const lockstep::Launcher& launcher, int local) {
  launcher.Run(Take<int>, local);
  launcher.Run([local](const Worker&) { return local; });  // a lambda that captures nothing
  launcher.Run([](const auto&) {});  // has no auto parameter
  launcher.Run(std::function<void(const Worker&)>());  // this function cannot travel
  launcher.Run([](int) {}, 1);  // first parameter of a launched function
  launcher.Run(Take<long>);  // one argument for each parameter
  launcher.Run(Take<int*>, &local);  // this type cannot travel
  launcher.Run(Take<const char*>, "text");  // this type cannot travel
  launcher.Run(Take<std::string_view>, "text");  // this type cannot travel
  launcher.Run(Take<std::span<int>>, std::span<int>());  // this type cannot travel
  launcher.Run(Take<at::IntArrayRef>, at::IntArrayRef());  // this type cannot travel
  launcher.Run(Take<std::function<int()>>, [local] { return local; });  // capturing lambdas cannot
  launcher.Run(Take<std::vector<double*>>, std::vector<double*>());  // this type cannot travel
  launcher.Run(Take<std::shared_ptr<int>>, nullptr);  // this type cannot travel
  launcher.Run(Take<std::tuple<int&>>, std::tie(local));  // a reference cannot travel
  launcher.Run(Take<WithPointer>, WithPointer());  // this type cannot travel
  launcher.Run(Take<WithReference>, WithReference{local});  // this type cannot travel
  launcher.Run(Take<WithArray>, WithArray());  // this type cannot travel
  launcher.Run(Take<Derived>, Derived());  // this type cannot travel
  launcher.Run(Take<Rows>, Rows());  // this type cannot travel
  launcher.Run(Take<Tagged<int>>, Tagged<int>());  // this type cannot travel
  launcher.Run(Take<Ordered>, Ordered());  // this type cannot travel
  launcher.Run(Take<WithPrivate>, WithPrivate());  // this type cannot travel
  launcher.Run(Take<torch::nn::Linear>, torch::nn::Linear(1, 1));  // lockstep::FromFactory()
  launcher.Run([](const Worker&) -> float* { return nullptr; });  // this type cannot travel
  lockstep::FromFactory([local] { return torch::nn::Linear(local, 1); });  // captures nothing
  lockstep::RegisterState("", [&] { return local; }, [](int) {});  // captures nothing
}
