#pragma once

// Transfers as MPI's own non-blocking collectives.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <mutex>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <mpi.h>

#include <shardstep/comm/detail/agreed_order.hpp>
#include <shardstep/comm/detail/mpi_channel.hpp>
#include <shardstep/comm/detail/transport.hpp>

namespace shardstep::detail {

/// One member's slot in a buffer, as MPI takes it. MPI keeps a type alive for as long as a
/// collective uses it.
class mpi_slot {
 public:
  mpi_slot(std::size_t bytes, std::size_t stride, std::size_t runs, std::size_t run_stride)
      : count(static_cast<int>(bytes)) {
    if (runs > 1 || stride != bytes) {
      MPI_Datatype spread = MPI_DATATYPE_NULL;
      check_mpi(MPI_Type_create_hvector(static_cast<int>(runs), std::exchange(count, 1),
                                        static_cast<MPI_Aint>(run_stride), MPI_BYTE, &spread),
                "MPI_Type_create_hvector");
      check_mpi(MPI_Type_create_resized(spread, 0, static_cast<MPI_Aint>(stride), &type),
                "MPI_Type_create_resized");
      MPI_Type_free(&spread);
      check_mpi(MPI_Type_commit(&type), "MPI_Type_commit");
    }
  }
  mpi_slot(const mpi_slot&) = delete;
  mpi_slot& operator=(const mpi_slot&) = delete;
  ~mpi_slot() {
    if (type != MPI_BYTE) {
      MPI_Type_free(&type);
    }
  }

  int count;
  MPI_Datatype type = MPI_BYTE;
};

/// Starts transfers of scattered slots, one at a time. Only MPI_Ialltoallw can reach addresses that
/// are further apart than an `int` counts, and it reads these arrays until it has ended.
class mpi_scatter {
 public:
  explicit mpi_scatter(std::size_t ranks) : counts_(ranks), zeros_(ranks), types_(2 * ranks) {}

  int start(const transfer& what, index_range part, MPI_Comm team, MPI_Request* request) {
    const bool gathers = what.kind == collective::all_gather;
    const std::span<MPI_Datatype> sent{types_.data(), what.among.size};
    const std::span<MPI_Datatype> received{sent.data() + sent.size(), sent.size()};
    // Each side's addresses count from a base of its own. Open MPI before 4.1.3 takes equal ones,
    // even MPI_BOTTOM, for MPI_IN_PLACE: https://github.com/open-mpi/ompi/issues/9650.
    const void* const from = &sending_base_;
    void* const to = &receiving_base_;
    for (std::size_t place = 0; place < what.among.size; ++place) {
      counts_[place] = place == what.among.index() ? 0 : 1;
      sent[place] = bytes_at(from, gathers ? what.from : what.scattered[place], part);
      received[place] = bytes_at(to, gathers ? what.scattered[place] : what.target(place, 0), part);
    }
    const int result =
        MPI_Ialltoallw(from, counts_.data(), zeros_.data(), sent.data(), to, counts_.data(),
                       zeros_.data(), received.data(), team, request);
    for (MPI_Datatype copy : std::span{types_}.first(2 * what.among.size)) {
      MPI_Type_free(&copy);
    }
    return result;
  }

 private:
  static MPI_Aint address_of(const void* place) {
    MPI_Aint address = 0;
    check_mpi(MPI_Get_address(place, &address), "MPI_Get_address");
    return address;
  }

  static MPI_Datatype bytes_at(const void* base, const std::byte* slot, index_range part) {
    const MPI_Aint address = address_of(slot + part.begin) - address_of(base);
    MPI_Datatype type = MPI_DATATYPE_NULL;
    check_mpi(
        MPI_Type_create_hindexed_block(1, static_cast<int>(part.size()), &address, MPI_BYTE, &type),
        "MPI_Type_create_hindexed_block");
    check_mpi(MPI_Type_commit(&type), "MPI_Type_commit");
    return type;
  }

  std::vector<int> counts_;
  std::vector<int> zeros_;
  std::vector<MPI_Datatype> types_;
  std::byte sending_base_{};
  std::byte receiving_base_{};
};

/// Starts the collective for the same part of each run.
inline int start_collective(const transfer& what, index_range part, MPI_Comm team,
                            MPI_Request* request) {
  const std::byte* const from = what.from + part.begin;
  std::byte* const to = what.to + part.begin;
  if (what.kind == collective::reduce_scatter) {
    return MPI_Ireduce_scatter_block(from, to, static_cast<int>(part.size() / sizeof(float)),
                                     MPI_FLOAT, MPI_SUM, team, request);
  }
  const mpi_slot slot(part.size(), what.stride, what.runs, what.run_stride);
  if (what.kind == collective::all_gather) {
    const bool is_in_place = what.from == what.target(what.among.index(), 0);
    return MPI_Iallgather(is_in_place ? MPI_IN_PLACE : from, slot.count, slot.type, to, slot.count,
                          slot.type, team, request);
  }
  const bool is_whole = part.size() == what.bytes;
  const mpi_slot packed(is_whole ? what.runs * what.bytes : part.size(), what.runs * what.bytes,
                        is_whole ? 1 : what.runs, what.bytes);
  return MPI_Ialltoall(from, slot.count, slot.type, to, packed.count, packed.type, team, request);
}

/// Within a call or a transfer. MPI counts in `int`, so long runs go in parts, of which this leaves
/// the last one under way.
inline void start_in_parts(mpi_channel& channel, std::size_t lane, const transfer& what,
                           MPI_Comm team, mpi_scatter* scatter = nullptr) {
  const std::size_t longest = what.kind == collective::reduce_scatter
                                  ? what.bytes
                                  : std::max<std::size_t>(channel.largest_message() / what.runs, 1);
  for_each_chunk({0, what.bytes}, longest, [&](index_range part) {
    channel.finish_collective(lane);
    channel.start_collective(
        lane, team, team == channel.comm() || what.is_later_round, [&](MPI_Request* request) {
          return scatter != nullptr ? scatter->start(what, part, team, request)
                                    : start_collective(what, part, team, request);
        });
  });
}

/// Each team has an MPI communicator of its own, which all optimizers share.
class mpi_transport : public transport {
 public:
  explicit mpi_transport(MPI_Comm own, std::chrono::duration<double> timeout,
                         std::size_t largest_message)
      : channel(own, timeout, largest_message) {}

  /// MPI has no split with a deadline, so the ranks first make sure that all are here.
  void prepare(team among, collective /*kind*/, std::size_t /*bytes*/) final {
    const auto turn = take_turn();
    if (std::ranges::find(teams_, among, &known_team::first) == teams_.end()) {
      channel.call({"split", among.size, among.stride}, [&] {
        MPI_Comm made = MPI_COMM_NULL;
        check_mpi(MPI_Comm_split(channel.comm(), static_cast<int>(among.member(0)), 0, &made),
                  "MPI_Comm_split");
        teams_.emplace_back(among, made);
      });
    }
  }

  void run(const transfer& what, void* /*stream*/) final {
    start(what, mpi_channel::lanes, nullptr);
    finish(mpi_channel::lanes);
    if (what.kind == collective::reduce_scatter) {
      for (float& sum : std::span{reinterpret_cast<float*>(what.to), what.bytes / sizeof(float)}) {
        sum /= static_cast<float>(what.among.size);
      }
    }
  }

  void start(const transfer& what, std::size_t lane, void* /*stream*/) final {
    const auto turn = take_turn();
    MPI_Comm team = std::ranges::find(teams_, what.among, &known_team::first)->second;
    names_.at(lane) = what.name();
    channel.transfer(what.name(), [&] {
      start_in_parts(channel, lane, what, team, what.scattered.empty() ? nullptr : &scatter_);
    });
  }

  void finish(std::size_t lane) final {
    const auto turn = take_turn();
    channel.transfer(names_.at(lane), [&] { channel.finish_collective(lane); });
  }

  [[nodiscard]] std::size_t lanes() const final { return mpi_channel::lanes; }
  [[nodiscard]] bool reduces() const final { return true; }
  [[nodiscard]] agreed_order* order() final { return &order_; }

  bool send_to_first(std::span<std::byte> bytes, std::size_t sender) final {
    const auto turn = take_turn();
    channel.transfer("send", [&] {
      channel.run_in_pairs(bytes.size(), [&](std::size_t peer) {
        return mpi_channel::route{channel.rank() == sender && peer == 0 ? bytes.data() : nullptr,
                                  channel.rank() == 0 && peer == sender ? bytes.data() : nullptr};
      });
    });
    return true;
  }

  /// Frees every MPI communicator, once the channel has ended cleanly.
  bool free_communicators() {
    for (known_team& each : std::exchange(teams_, {})) {
      MPI_Comm_free(&each.second);
    }
    MPI_Comm own = channel.comm();
    return MPI_Comm_free(&own) == MPI_SUCCESS;
  }

  /// Waits for the transfers that are queued on the second thread. The caller may use the channel
  /// while it holds the lock.
  [[nodiscard]] virtual std::unique_lock<std::mutex> take_turn() = 0;

  mpi_channel channel;

 private:
  using known_team = std::pair<team, MPI_Comm>;

  std::vector<known_team> teams_;
  agreed_order order_;
  mpi_scatter scatter_{channel.size()};
  /// Of the transfer in each lane.
  std::array<std::string_view, mpi_channel::lanes + 1> names_{};
};

}  // namespace shardstep::detail
