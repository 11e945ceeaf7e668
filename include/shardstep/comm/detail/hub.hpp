#pragma once

// The thread on rank 0 through which the hosts of an NCCL job compare their calls, and learn which
// rank has stalled or died. See "The hub" in docs/design-notes.md.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <poll.h>

#include <shardstep/comm/detail/failures.hpp>
#include <shardstep/comm/detail/hub_protocol.hpp>
#include <shardstep/system/awake_time.hpp>

namespace shardstep::detail {

class hub {
 public:
  hub(const tcp_address& where, std::size_t ranks, std::chrono::duration<double> timeout)
      : listener_(where), members_(ranks), timeout_(timeout) {
    std::random_device entropy;
    for (std::uint64_t& word : key_) {
      word = std::uniform_int_distribution<std::uint64_t>{}(entropy);
    }
    thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
  }

  [[nodiscard]] hub_address address() const { return {listener_.address, key_}; }

 private:
  struct member {
    std::unique_ptr<tcp_stream> stream;
    bool has_ended = false;
    std::optional<hub_message> joined;
    /// Its position at the roll call, and whether it was waiting in a call there.
    std::optional<std::pair<std::uint64_t, bool>> answer;
  };

  /// It stops only once it is idle, so that rank 0's last words are passed on.
  void serve(const std::stop_token& stop) {
    try {
      for (bool is_stopping = false; take_messages() || !is_stopping; watch_clocks()) {
        is_stopping = stop.stop_requested();
      }
    } catch (const std::exception& failure) {
      tell_all(hub_message::with_text(topic::ended, 0, describe_failure(0, failure.what())));
    }
  }

  /// Waits for a tick at most. Returns whether any rank has sent anything.
  bool take_messages() {
    std::vector<pollfd> watched{{listener_.descriptor(), POLLIN, 0}};
    for (const member& each : members_) {
      watched.push_back({each.stream ? each.stream->descriptor() : -1, POLLIN, 0});
    }
    for (const auto& stranger : strangers_) {
      watched.push_back({stranger->descriptor(), POLLIN, 0});
    }
    ::poll(watched.data(), watched.size(), static_cast<int>(hub_tick.count()));
    bool heard = false;
    for (std::size_t rank = 0; rank < members_.size(); ++rank) {
      if (watched[1 + rank].revents != 0) {
        hear(rank);
        heard = true;
      }
    }
    for (std::size_t i = strangers_.size(); i-- > 0;) {
      if (watched[1 + members_.size() + i].revents != 0) {
        greet(std::move(strangers_[i]));
        strangers_.erase(strangers_.begin() + static_cast<std::ptrdiff_t>(i));
      }
    }
    if (auto stranger = watched[0].revents != 0 ? listener_.accept_one() : nullptr) {
      strangers_.push_back(std::move(stranger));
    }
    return heard;
  }

  /// A greeting is sent in one piece, so the hub never waits for the rest of one.
  void greet(std::unique_ptr<tcp_stream> stream) {
    hub_greeting greeting{};
    if (recv(stream->descriptor(), &greeting, sizeof greeting, MSG_DONTWAIT) == sizeof greeting &&
        greeting.key == key_ && greeting.rank < members_.size()) {
      if (earliest_end_) {
        earliest_end_->send_on(*stream);
      }
      members_[greeting.rank].stream = std::move(stream);
    }
  }

  void hear(std::size_t rank) {
    member& sender = members_[rank];
    std::optional<hub_message> message = hub_message::receive_on(*sender.stream);
    if (!message) {
      sender.stream.reset();
      if (!sender.has_ended) {
        announce_end(hub_message::with_text(
            topic::ended, 0, concat("rank ", rank, " has died, or lost its network")));
      }
    } else if (message->about == topic::join) {
      sender.joined = std::move(message);
      if (++joined_ == members_.size()) {
        complete_call();
      }
    } else if (message->about == topic::present) {
      sender.answer = {message->position, message->flag};
    } else if (message->about == topic::ended) {
      sender.has_ended = true;
      if (std::exchange(sender.joined, {})) {  // It gave up waiting, so the call must not complete.
        --joined_;
      }
      announce_end(*message);
    } else if (!roll_call_) {
      roll_call_.emplace();
      tell_all({topic::roll_call});
    }
  }

  void complete_call() {
    std::vector<hub_message> joined;
    std::vector<call_packet> calls;
    joined.reserve(members_.size());
    calls.reserve(members_.size());
    for (member& each : members_) {
      calls.push_back(
          joined.emplace_back(std::exchange(each.joined, {}).value_or(hub_message{})).call);
    }
    joined_ = 0;
    told_of_position_ = UINT64_MAX;
    const auto all_same = [&](auto field) {
      return std::ranges::all_of(
          joined, [&](const hub_message& its) { return its.*field == joined[0].*field; });
    };
    const std::string mismatch = describe_mismatch(calls);
    hub_message reply =
        hub_message::with_text(mismatch.empty() ? topic::all_joined : topic::mismatch, 0, mismatch);
    reply.flag = !all_same(&hub_message::position);
    // Equal shares go once. Else every rank gets all, which among many is quicker on NCCL, if that
    // can still move.
    constexpr std::size_t most_sent = std::size_t{1} << 20U;
    const bool is_gather = !joined[0].bytes.empty() && !joined.back().bytes.empty();
    if (mismatch.empty() && all_same(&hub_message::bytes)) {
      reply.bytes = joined[0].bytes;
    } else if (mismatch.empty() && is_gather && !reply.flag &&
               joined.size() * joined.size() * calls[0].bytes > most_sent) {
      reply.about = topic::too_large;
    } else if (mismatch.empty()) {
      for (const hub_message& its : joined) {
        reply.bytes.insert(reply.bytes.end(), its.bytes.begin(), its.bytes.end());
      }
    }
    tell_all(reply);
  }

  void watch_clocks() {
    if (joined_ == 0) {
      call_open_for_ = {};
    } else if (call_open_for_.waited() > hub_tick) {
      tell_of_waiting();
    }
    const auto is_accounted_for = [](const member& each) { return each.answer || each.has_ended; };
    if (roll_call_ && (std::ranges::all_of(members_, is_accounted_for) ||
                       roll_call_->waited() > time_to_answer(timeout_))) {
      roll_call_.reset();
      announce_end(hub_message::with_text(topic::ended, 0, name_the_stalled()));
    }
  }

  /// A rank that has gone past the earliest position at which another waits can tell that they have
  /// parted.
  void tell_of_waiting() {
    const auto position = [](const member& each) {
      return each.joined ? each.joined->position : UINT64_MAX;
    };
    const std::uint64_t earliest = position(*std::ranges::min_element(members_, {}, position));
    if (std::exchange(told_of_position_, earliest) != earliest) {
      tell_all(hub_message::with_text(topic::waiting, earliest,
                                      name_ranks(members_.size(), [&](std::size_t rank) {
                                        return position(members_[rank]) == earliest;
                                      })));
    }
  }

  /// Those are the ranks that do not answer, or else those that are furthest behind.
  [[nodiscard]] std::string name_the_stalled() const {
    const auto progress = [](const member& each) {
      return each.has_ended ? std::optional{std::pair{UINT64_MAX, true}} : each.answer;
    };
    const auto least = progress(*std::ranges::min_element(members_, {}, progress));
    if (std::ranges::all_of(members_, [&](const member& each) {
          return each.has_ended || progress(each) == least;
        })) {
      return concat(
          "all ranks made the same calls, so a GPU or the network is stuck: NCCL did not finish",
          within(timeout_));
    }
    return concat(name_ranks(members_.size(),
                             [&](std::size_t rank) { return progress(members_[rank]) == least; }),
                  " did not join the others", within(timeout_));
  }

  void announce_end(const hub_message& end) {
    if (!earliest_end_ || end.position < earliest_end_->position) {
      earliest_end_ = end;
      tell_all(end);
    }
  }

  void tell_all(const hub_message& message) const {
    for (const member& each : members_) {
      if (each.stream) {
        message.send_on(*each.stream);
      }
    }
  }

  tcp_listener listener_;
  decltype(hub_address::key) key_{};
  std::vector<member> members_;
  /// Connections that have yet to give the key.
  std::vector<std::unique_ptr<tcp_stream>> strangers_;
  std::chrono::duration<double> timeout_;
  std::size_t joined_ = 0;
  awake_timer call_open_for_;
  std::uint64_t told_of_position_ = UINT64_MAX;
  std::optional<awake_timer> roll_call_;
  std::optional<hub_message> earliest_end_;
  std::jthread thread_;
};

}  // namespace shardstep::detail
