#pragma once

// The bodies of comm/mpi.hpp.

#include <chrono>
#include <memory>
#include <optional>

#include <shardstep/comm/detail/mpi_sessions.hpp>
#include <shardstep/comm/mpi.hpp>
#include <shardstep/core/attributes.hpp>

namespace shardstep {

SHARDSTEP_DETAIL_BODY mpi_communicator::mpi_communicator(MPI_Comm borrowed, mpi_options options)
    : session_(std::make_shared<detail::mpi_session>(borrowed, options.timeout,
                                                     options.largest_message)),
      transport_(session_.get()),
      worker_(session_->worker.get()),
      rank_(session_->channel.rank()),
      size_(session_->channel.size()) {
  detail::mpi_sessions::keep(session_);
  session_->channel.connect();
}

SHARDSTEP_DETAIL_BODY mpi_communicator::~mpi_communicator() {
  if (session_->home.is_away()) {
    detail::never_destroy(session_);
    return;
  }
  session_->leave(std::uncaught_exceptions() > exceptions_at_start_
                      ? " failed with an exception; its own error says why"
                      : detail::has_finished);
  session_->released = true;
}

SHARDSTEP_DETAIL_BODY void mpi_communicator::all_gather(std::span<const std::byte> mine,
                                                        std::span<std::byte> all) {
  const detail::call_signature call = detail::check_all_gather(size_, mine, all);
  const auto turn = session_->take_turn();
  detail::mpi_channel& channel = session_->channel;
  if (mine.size() <= sizeof(detail::call_packet::payload)) {
    channel.gather_small(call, mine, all);
    return;
  }
  const detail::transfer what{
      detail::collective::all_gather, {rank_, 1, size_}, mine.data(), all.data(), mine.size()};
  channel.call(call, [&] {
    start_in_parts(channel, 0, what, channel.comm());
    channel.finish_collective(0);
  });
}

SHARDSTEP_DETAIL_BODY void mpi_communicator::all_to_all(std::span<const std::byte> from,
                                                        std::size_t stride,
                                                        std::span<std::byte> to) {
  const detail::call_signature call = detail::check_all_to_all(size_, from, stride, to);
  const auto turn = session_->take_turn();
  // In pairs, since MPI's own would overwrite this rank's slot.
  session_->channel.call(call, [&] {
    session_->channel.run_in_pairs(call.bytes, [&](std::size_t peer) {
      return detail::mpi_channel::route{from.data() + (peer * stride),
                                        to.data() + (peer * call.bytes)};
    });
  });
}

SHARDSTEP_DETAIL_BODY void mpi_communicator::broadcast(std::span<std::byte> bytes, int root) {
  const detail::call_signature call = detail::check_broadcast(size_, bytes, root);
  const auto turn = session_->take_turn();
  detail::mpi_channel& channel = session_->channel;
  channel.call(call, [&] {
    detail::for_each_chunk({0, bytes.size()}, channel.largest_message(), [&](index_range part) {
      channel.start_collective(0, channel.comm(), true, [&](MPI_Request* request) {
        return MPI_Ibcast(&bytes[part.begin], static_cast<int>(part.size()), MPI_BYTE, root,
                          channel.comm(), request);
      });
      channel.finish_collective(0);
    });
  });
}

SHARDSTEP_DETAIL_BODY void mpi_communicator::abort(std::string_view reason) {
  session_->abort(detail::describe_failure(rank_, reason));
}

SHARDSTEP_DETAIL_BODY void detail::run_on_mpi(function_ref<void(mpi_communicator&)> work,
                                              mpi_options options) {
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) {
    fail("run_mpi starts MPI, but it has been started; make an mpi_communicator instead");
  }
  int level = MPI_THREAD_SINGLE;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");

  const home_process home;
  std::optional<mpi_communicator> ranks;
  try {
    work(ranks.emplace(MPI_COMM_WORLD, options));
  } catch (...) {
    const std::string reason = describe_current_exception();
    home.exit_if_away(reason);
    print_line(concat("rank ", mpi_rank(MPI_COMM_WORLD), ": ", reason));
    if (ranks) {
      ranks->abort(reason);
      // Let the other ranks unwind and print their errors before the job is ended. With abandoned
      // buffers, a further MPI call could write to memory that the caller has freed.
      if (!buffers_abandoned) {
        static_cast<void>(all_ended_well(ranks->session_->channel.comm(), false, moment_to_unwind));
      }
    }
    abort_mpi_job();
  }
  home.exit_if_away();

  // Open MPI's launcher can hang if one rank aborts while another is in MPI_Finalize, so no rank
  // goes there before it knows that all will.
  mpi_session& session = *ranks->session_;
  session.leave(has_finished);
  session.wait_for_all_to_leave();
  if (!all_ended_well(session.channel.comm(), true, std::chrono::duration<double>::max())) {
    abort_mpi_job();
  }
  ranks.reset();
  check_mpi(MPI_Finalize(), "MPI_Finalize");
}

}  // namespace shardstep
