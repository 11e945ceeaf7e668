#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <memory>
#include <string_view>
#include <thread>

#include "cuda/gpu.hpp"
#include "cuda/stand_in/flag.hpp"
#include "cuda/stand_in/stand_in.hpp"

namespace test {

/// A kernel that runs until the gate is opened or destroyed.
class gate {
 public:
  explicit gate(cudaStream_t queue) {
    require(stand_in::launch_kernel(queue, [opened = opened_] { opened->wait_unordered(); }));
  }
  gate(const gate&) = delete;
  gate& operator=(const gate&) = delete;
  ~gate() { open(); }

  void open() const { opened_->raise(); }

 private:
  std::shared_ptr<stand_in::flag> opened_ = std::make_shared<stand_in::flag>();
};

/// Whether `condition()` comes true. The limit is there only so that a failure does not hang.
template <class Condition>
bool eventually(Condition condition) {
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > limit) {
      return false;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return true;
}

inline bool finishes(cudaStream_t queue) {
  return eventually([&] { return cudaStreamQuery(queue) == cudaSuccess; });
}

/// The streams of a `gpu::trainer`, in the order in which it creates them.
inline constexpr std::array<std::string_view, 6> stream_names{"main",   "weights",   "gradients",
                                                              "states", "downloads", "uploads"};

/// The stream that a trainer whose main stream is `main` created so many after that one.
inline cudaStream_t stream_after(cudaStream_t main, std::ptrdiff_t distance) {
  const auto all = stand_in::streams_of_this_thread();
  return all.at(static_cast<std::size_t>(std::ranges::find(all, main) - all.begin() + distance));
}

/// One of `stream_names`. With offloaded weights, only the first two have those places.
inline cudaStream_t stream_named(std::string_view name, cudaStream_t main) {
  return stream_after(main, std::ranges::find(stream_names, name) - stream_names.begin());
}

}  // namespace test
