#include "server.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ATen/ATen.h"

namespace example {

Server::Server(Decoder decoder)
    : decoder_(std::move(decoder)), thread_(&Server::Serve, this) {}

Server::~Server() {
  Submit({}, 0);
  thread_.join();
}

std::future<Tokens> Server::Submit(Tokens prompt, int64_t count) {
  const std::scoped_lock lock(mutex_);
  submitted_.notify_one();
  return queue_.emplace_back(std::move(prompt), count).reply.get_future();
}

void Server::Broadcast(Tokens& values) const {
  std::vector<at::Tensor> tensors = {at::tensor(values).to(decoder_.device())};
  decoder_.group()->broadcast(tensors)->wait();
  const at::Tensor result = tensors[0].cpu();
  std::copy_n(result.const_data_ptr<int64_t>(), values.size(), values.begin());
}

Server::Request Server::NextRequest() {
  Request request;
  if (decoder_.group()->getRank() == 0) {
    std::unique_lock lock(mutex_);
    submitted_.wait(lock, [&] { return !queue_.empty(); });
    request = std::move(queue_.front());
    queue_.pop_front();
  }
  Tokens sizes = {std::ssize(request.tokens), request.count};
  Broadcast(sizes);
  request.tokens.resize(sizes[0]);
  request.count = sizes[1];
  if (!request.tokens.empty()) Broadcast(request.tokens);
  return request;
}

void Server::Serve() {
  for (Request request = NextRequest(); !request.tokens.empty();
       request = NextRequest()) {
    for (int64_t i = 0; i < request.count; ++i)
      request.tokens.push_back(decoder_.NextToken(request.tokens));
    request.reply.set_value(request.tokens);
  }
}

}  // namespace example
