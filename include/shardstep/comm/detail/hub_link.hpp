#pragma once

// A rank's connection to the hub. It has a thread of its own, and so answers while the caller is
// blocked. See "The hub" in docs/design-notes.md.

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>

#include <poll.h>

#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/comm/detail/hub_protocol.hpp>

#include <shardstep/core/function_ref.hpp>
#include <shardstep/system/awake_time.hpp>

namespace shardstep::detail {

/// Any thread may call its members, apart from `call` and `begin_transfer`.
class hub_link {
 public:
  hub_link(const hub_address& hub, std::size_t rank, std::chrono::duration<double> timeout)
      : stream_(hub.where), rank_(rank), timeout_(timeout) {
    const hub_greeting greeting{hub.key, rank};
    check_socket(stream_.send_all(as_bytes(std::span{&greeting, 1})), "greet rank 0");
  }

  hub_link(const hub_link&) = delete;
  hub_link& operator=(const hub_link&) = delete;
  ~hub_link() { say_ended(concat("rank ", rank_, has_finished), false); }

  /// Starts the thread, which also runs `on_tick` about once in each `hub_tick`.
  void start(std::function<void()> on_tick) {
    thread_ = std::jthread([this, tick = std::move(on_tick)](const std::stop_token& stop) {
      for (; !stop.stop_requested(); tick()) {
        listen();
      }
    });
  }
  void stop() { thread_ = {}; }

  /// Collective. Returns the hub's reply once all ranks have brought their `share` to this call.
  /// Until then it calls `meanwhile(time waited)`, which must throw once there is a `failure`.
  hub_message call(const call_signature& signature, std::span<const std::byte> share,
                   function_ref<void(std::chrono::duration<double>)> meanwhile) {
    std::unique_lock lock(mutex_);
    is_in_call_ = true;
    hub_message{topic::join,
                position_,
                false,
                call_packet::of(signature, position_, {}),
                {share.begin(), share.end()}}
        .send_on(stream_);
    for (awake_timer timer;
         !replied_.wait_for(lock, hub_tick, [&] { return reply_.has_value(); });) {
      lock.unlock();
      meanwhile(timer.waited());
      lock.lock();
    }
    return std::exchange(reply_, {}).value_or(hub_message{});
  }

  /// Names the ranks that are waiting in a call where this one has a transfer; empty if none is.
  [[nodiscard]] std::string strays() const {
    const std::scoped_lock lock(mutex_);
    return waiting_ && waiting_->position < position_ ? waiting_->text() : "";
  }

  [[nodiscard]] bool is_in_call() const {
    const std::scoped_lock lock(mutex_);
    return is_in_call_;
  }

  void begin_transfer() {
    const std::scoped_lock lock(mutex_);
    ++position_;
  }

  /// Why what this rank has begun can never end; empty if it can.
  [[nodiscard]] std::string failure() const {
    const std::scoped_lock lock(mutex_);
    return end_ && !reply_ && end_->position < position_ + (is_in_call_ ? 1 : 0) ? end_->text()
                                                                                 : "";
  }

  /// Asks the hub which rank has stalled. The answer, or the lack of one, becomes the `failure`.
  void raise_alarm() {
    const std::scoped_lock lock(mutex_);
    if (!since_alarm_) {
      since_alarm_.emplace();
      hub_message{topic::alarm}.send_on(stream_);
    }
  }

  /// Tells the other ranks that this one makes no further call. If it has `failed`, even those that
  /// it has begun will not end.
  void say_ended(const std::string& reason, bool failed) {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(has_ended_, true)) {
      hub_message::with_text(topic::ended, failed ? 0 : position_, reason).send_on(stream_);
    }
  }

 private:
  /// Waits for a tick at most.
  void listen() {
    pollfd watched{is_connected_ ? stream_.descriptor() : -1, POLLIN, 0};
    const bool has_news = ::poll(&watched, 1, static_cast<int>(hub_tick.count())) > 0;
    std::optional<hub_message> message = has_news ? hub_message::receive_on(stream_) : std::nullopt;
    const std::scoped_lock lock(mutex_);
    if (message) {
      take(std::move(*message));
    } else if (has_news) {
      is_connected_ = false;
      end_ = end_.value_or(
          hub_message::with_text(topic::ended, 0, "rank 0 has died, or lost its network"));
    }
    if (since_alarm_ && since_alarm_->waited() > 2 * time_to_answer(timeout_) &&
        (!end_ || end_->position > 0)) {
      end_ = hub_message::with_text(topic::ended, 0,
                                    concat(is_connected_ ? "rank 0" : "the other ranks",
                                           " did not answer", within(timeout_)));
    }
  }

  void take(hub_message message) {
    if (message.about == topic::waiting) {
      waiting_ = std::move(message);
    } else if (message.about == topic::roll_call) {
      hub_message{topic::present, position_, is_in_call_}.send_on(stream_);
    } else if (message.about == topic::ended) {
      end_ = std::move(message);
    } else {
      reply_ = std::move(message);
      waiting_.reset();
      is_in_call_ = false;
      ++position_;
      replied_.notify_one();
    }
  }

  tcp_stream stream_;
  std::size_t rank_;
  std::chrono::duration<double> timeout_;
  bool is_connected_ = true;

  mutable std::mutex mutex_;
  std::condition_variable replied_;
  /// The calls that have ended, and the transfers that have been begun.
  std::uint64_t position_ = 0;
  bool is_in_call_ = false;
  bool has_ended_ = false;
  std::optional<hub_message> waiting_;
  std::optional<hub_message> reply_;
  std::optional<hub_message> end_;
  std::optional<awake_timer> since_alarm_;
  std::jthread thread_;
};

}  // namespace shardstep::detail
