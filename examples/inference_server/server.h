// Serves a Decoder from a background thread.

#ifndef EXAMPLES_INFERENCE_SERVER_SERVER_H_
#define EXAMPLES_INFERENCE_SERVER_SERVER_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "decoder.h"

namespace example {

// Every rank of the decoder's group runs one. The first rank takes the
// requests, and tells the others of each.
class Server {
 public:
  explicit Server(Decoder decoder);
  // On the first rank it finishes the requests, and then stops all ranks. On
  // the others it waits for that.
  ~Server();

  // Returns `prompt`, which must not be empty, followed by `count` new tokens.
  // Call it only on the first rank.
  std::future<Tokens> Submit(Tokens prompt, int64_t count);

 private:
  struct Request {
    Tokens tokens;  // If it is empty, the server is to stop.
    int64_t count = 0;
    std::promise<Tokens> reply;
  };

  // Blocks until the first rank has a request, and returns it on all ranks.
  Request NextRequest();
  void Broadcast(Tokens& values) const;
  void Serve();

  const Decoder decoder_;
  std::mutex mutex_;
  std::condition_variable submitted_;
  std::deque<Request> queue_;
  std::thread thread_;
};

}  // namespace example

#endif  // EXAMPLES_INFERENCE_SERVER_SERVER_H_
