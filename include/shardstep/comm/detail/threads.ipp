#pragma once

// The bodies of comm/threads.hpp and comm/with_overlap.hpp.

#include <algorithm>
#include <system_error>
#include <thread>

#include <shardstep/comm/detail/rank_endings.hpp>
#include <shardstep/comm/detail/rendezvous.hpp>
#include <shardstep/comm/detail/thread_transport.hpp>
#include <shardstep/comm/threads.hpp>
#include <shardstep/comm/with_overlap.hpp>
#include <shardstep/core/attributes.hpp>
#include <shardstep/system/serial_worker.hpp>

namespace shardstep {

SHARDSTEP_DETAIL_BODY std::vector<thread_communicator> thread_communicator::create(
    int ranks, thread_options options) {
  if (ranks < 1) {
    detail::fail("the number of ranks is ", ranks, "; give at least 1");
  }
  detail::check_timeout(options.timeout);
  const auto shared =
      std::make_shared<detail::rendezvous>(static_cast<std::size_t>(ranks), options.timeout);
  std::vector<thread_communicator> all;
  all.reserve(shared->size());
  for (std::size_t rank = 0; rank < shared->size(); ++rank) {
    all.push_back(thread_communicator(shared, rank));
  }
  return all;
}

SHARDSTEP_DETAIL_BODY thread_communicator::thread_communicator(
    std::shared_ptr<detail::rendezvous> shared, std::size_t rank)
    : rank_(rank),
      size_(shared->size()),
      shared_(std::move(shared)),
      worker_(std::make_shared<detail::serial_worker>()),
      transport_(std::make_unique<detail::thread_transport>(*shared_)) {}

SHARDSTEP_DETAIL_BODY thread_communicator::~thread_communicator() {
  if (home_.is_away()) {
    detail::never_destroy(shared_, worker_);
  } else if (shared_) {
    worker_->stop();
    shared_->close(detail::concat("rank ", rank_, detail::has_finished));
  }
}

SHARDSTEP_DETAIL_BODY void thread_communicator::all_gather(std::span<const std::byte> mine,
                                                           std::span<std::byte> all) {
  collect(detail::check_all_gather(size_, mine, all), mine.data(), all);
  detail::copy_bytes(mine.data(), all.subspan(rank_ * mine.size(), mine.size()));
}

SHARDSTEP_DETAIL_BODY void thread_communicator::all_to_all(std::span<const std::byte> from,
                                                           std::size_t stride,
                                                           std::span<std::byte> to) {
  collect(detail::check_all_to_all(size_, from, stride, to), from.data(), to);
}

SHARDSTEP_DETAIL_BODY void thread_communicator::broadcast(std::span<std::byte> bytes, int root) {
  const detail::call_signature call = detail::check_broadcast(size_, bytes, root);
  take_turn().meet(rank_, {call, bytes.data()},
                   [&](auto offers) { detail::copy_bytes(offers[call.argument].data, bytes); });
}

SHARDSTEP_DETAIL_BODY detail::rendezvous& thread_communicator::take_turn() {
  home_.require_home("communicator");
  worker_->wait();
  return *shared_;
}

SHARDSTEP_DETAIL_BODY void thread_communicator::collect(const detail::call_signature& call,
                                                        const std::byte* from,
                                                        std::span<std::byte> to) {
  take_turn().meet(rank_, {call, from}, [&](auto offers) {
    for (std::size_t r = 0; r < size_ && call.bytes > 0; ++r) {
      if (r != rank_) {
        detail::copy_bytes(offers[r].data + rank_ * call.argument,
                           to.subspan(r * call.bytes, call.bytes));
      }
    }
  });
}

SHARDSTEP_DETAIL_BODY void thread_communicator::abort(std::string_view reason) {
  if (!home_.is_away()) {
    shared_->close(detail::describe_failure(rank_, reason), /*a_rank_failed=*/true);
  }
}

SHARDSTEP_DETAIL_BODY with_overlap::with_overlap(communicator_ref inner)
    : inner_(inner), worker_(std::make_shared<detail::serial_worker>()) {}

SHARDSTEP_DETAIL_BODY with_overlap::~with_overlap() {
  home_.is_away() ? detail::never_destroy(worker_) : worker_->stop();
}

SHARDSTEP_DETAIL_BODY communicator_ref with_overlap::take_turn() {
  home_.require_home("communicator");
  worker_->wait();
  return inner_;
}

SHARDSTEP_DETAIL_BODY void detail::run_on_threads(int ranks,
                                                  function_ref<void(thread_communicator&)> work,
                                                  thread_options options) {
  std::vector<thread_communicator> communicators = thread_communicator::create(ranks, options);
  rank_endings endings(communicators.size());
  const home_process home;
  const auto run = [&](std::size_t rank) {
    thread_communicator self = std::move(communicators[rank]);
    const auto fail_rank = [&](bool is_echo) {
      const std::string cause = describe_current_exception();
      home.exit_if_away(cause);
      endings.keep_exception(is_echo);
      self.abort(cause);
      endings.mark_ended(rank);
      endings.end_process_unless_all_end(meeting_place_of(self).time_to_leave(), cause);
    };
    try {
      work(self);
      home.exit_if_away();
      endings.mark_ended(rank);
      // The work may have caught a timeout and returned, while the rank that caused it still runs.
      if (const std::string stall = meeting_place_of(self).stall(); !stall.empty()) {
        endings.end_process_unless_all_end(moment_to_unwind, "shardstep: " + stall);
      }
    } catch (const failed_elsewhere&) {
      fail_rank(true);
    } catch (...) {
      fail_rank(false);
    }
  };
  std::vector<std::jthread> others;
  others.reserve(communicators.size());
  for (std::size_t rank = 1; rank < communicators.size(); ++rank) {
    try {
      others.emplace_back(run, rank);
    } catch (const std::system_error& failure) {
      communicators[rank].abort("its thread did not start");
      // The ranks that did start must not wait for this one, for later ones, or for rank 0.
      for (std::size_t unstarted = rank; unstarted <= communicators.size(); ++unstarted) {
        endings.mark_ended(unstarted % communicators.size());
      }
      fail<resource_error>("cannot start a thread for rank ", rank, " of ", ranks, ": ",
                           failure.what(), "; use fewer ranks");
    }
  }
  run(0);
  others.clear();  // This joins the threads.
  endings.rethrow_any();
}

}  // namespace shardstep
