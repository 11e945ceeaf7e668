#pragma once

// The calls into NCCL, with the order, the timeout and the abort that NCCL leaves to its caller.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <exception>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <shardstep/comm/detail/agreed_order.hpp>
#include <shardstep/comm/detail/hub.hpp>
#include <shardstep/comm/detail/hub_link.hpp>
#include <shardstep/comm/detail/nccl_calls.cuh>
#include <shardstep/comm/detail/nccl_release.cuh>
#include <shardstep/core/checksum.hpp>
#include <shardstep/cuda/hooks.cuh>
#include <shardstep/cuda/stream.cuh>
#include <shardstep/system/home_process.hpp>
#include <shardstep/system/host.hpp>

namespace shardstep::detail {

/// The caller's NCCL communicator, and those split from it for replicas, which live and fail
/// together.
///
/// NCCL can deadlock if two communicators run on one GPU at once, so each launch waits for the one
/// before it. The host may block for ever in a launch that finds CUDA's queue full, or in a wait of
/// the caller's own. So launches are bounded, and the link's thread is a watchdog that aborts.
class nccl_session : public transport {
 public:
  nccl_session(ncclComm_t borrowed, std::chrono::duration<double> timeout)
      : all_(borrowed), timeout_(timeout) {
    if (borrowed == nullptr) {
      fail("the NCCL communicator is null; create it with ncclCommInitRank first");
    }
    check_timeout(timeout);
    int current = 0;
    call(all_, "ncclCommUserRank", [&] { return ncclCommUserRank(all_, &rank_); });
    call(all_, "ncclCommCount", [&] { return ncclCommCount(all_, &size_); });
    call(all_, "ncclCommCuDevice", [&] { return ncclCommCuDevice(all_, &gpu_); });
    or_abort([&] {
      current = current_gpu();
      launched_.resize(most_in_flight);
    });
    require_own_gpu(current);
  }

  ~nccl_session() override {
    if (home.is_away()) {
      never_destroy(link_, hub_, launched_, query_);
      return;
    }
    const bool is_in_order = link_ && !aborted() && !teams_.empty() && all_are_leaving();
    if (link_) {
      link_->stop();
    }
    if (!link_ || has_strayed_) {
      abort(link_ ? strayed : "its construction failed");
    }
    if (!is_aborted_ &&
        !release_all(team_comms(), is_in_order ? ncclCommDestroy : ncclCommAbort, gpu_)) {
      print_line("shardstep: NCCL does not release the replicas' communicators, so they are left");
    }
    link_.reset();
  }

  /// This rank and the number of ranks, as in the NCCL communicator.
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// Whether the caller's NCCL communicator has been aborted, and so must not be destroyed. Ranks
  /// that have parted with transfers queued count as aborted, since they are about to be.
  [[nodiscard]] bool aborted() const { return is_aborted_ || has_strayed_; }

  /// Aborts every communicator, which makes their kernels exit. Every later call throws, on all
  /// ranks.
  void abort(std::string_view reason) {
    const std::scoped_lock only_one(aborting_);
    if (is_aborted_ || home.is_away()) {
      return;
    }
    aborted_because_ = concat("rank ", rank_, " aborted its NCCL communicator, which must not be ",
                              "used or destroyed now: ", reason);
    is_aborted_ = true;
    if (link_) {
      link_->say_ended(describe_failure(static_cast<std::size_t>(rank_), reason), true);
    }
    // An abort frees what a call is using, but it is also the only way out of one that is stuck.
    for (awake_timer timer; is_in_nccl_ && timer.waited() < abort_patience;) {
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
    // A split that is under way may still make its child, and shares its abort flag with it. So
    // the parent goes first then, and only afterwards is the child looked at.
    std::vector<ncclComm_t> comms = is_splitting_ ? std::vector<ncclComm_t>{} : team_comms();
    comms.push_back(all_);
    if (!release_all(comms, ncclCommAbort, gpu_) ||
        (is_splitting_ && !release_all(team_comms(), ncclCommAbort, gpu_))) {
      print_line(
          concat("shardstep: ncclCommAbort does not return, so the process ends here: ", reason));
      std::_Exit(EXIT_FAILURE);
    }
  }

  void run(const transfer& what, void* stream) final {
    require_alive();
    ncclComm_t comm = comm_for(what.among, what.kind);
    auto* const on = static_cast<cudaStream_t>(stream);
    launch(comm, what.name(), on, [&] { return queue_transfer(what, comm, on); });
  }

  [[nodiscard]] bool reduces() const final { return true; }
  [[nodiscard]] agreed_order* order() final { return &order_; }

  void check_progress(std::chrono::duration<double> waited) final {
    if (has_strayed_) {
      abort(strayed);
    }
    check_health(waited);
  }

 protected:
  /// Collective. `gather(mine, all)` is an all-gather of host memory that needs no hub. If
  /// construction throws before this has returned, the destructor aborts the borrowed communicator,
  /// because the caller then has no object on which to call `aborted`.
  template <class Gather>
  void connect(Gather gather) {
    const auto from_each = [&]<class T>(const T& mine) {
      std::vector<T> all(static_cast<std::size_t>(size_));
      gather(as_bytes(std::span{&mine, 1}), as_writable_bytes(std::span{all}));
      return all;
    };
    const std::vector<std::uint64_t> hosts = from_each(checksum(host_on_network()));
    if (rank_ == 0) {
      const char* chosen = std::getenv("NCCL_SOCKET_IFNAME");  // NOLINT(concurrency-mt-unsafe)
      const char* usual = std::ranges::count(hosts, hosts[0]) == size_ ? "=lo" : "^lo,docker";
      hub_ =
          std::make_unique<hub>(address_on(chosen != nullptr && *chosen != '\0' ? chosen : usual),
                                hosts.size(), timeout_);
    }
    const hub_address address = from_each(hub_ ? hub_->address() : hub_address{})[0];
    link_ = std::make_unique<hub_link>(address, static_cast<std::size_t>(rank_), timeout_);
    link_->start([this] { watch(); });
    open({"construction"}, {});  // So rank 0 cannot leave before every rank has reached the hub.
  }

  /// Collective. Makes a communicator for the team, if this kind of collective needs one.
  void split_for(team among, collective kind) {
    if (comm_for(among, kind) != nullptr) {
      return;
    }
    wait_until([&] { return is_done(latest_launch().query()); });  // A split needs an idle parent.
    ncclComm_t& made = begin_split(among);
    call(all_, "ncclCommSplit", [&] {
      return ncclCommSplit(all_, static_cast<int>(among.member(0)), rank_, &made, nullptr);
    });
    // A non-blocking split can return success first, and set its result later from another thread.
    wait_until([&] {
      return is_ready(all_, "ncclCommSplit") && std::atomic_ref(made).load() != nullptr &&
             is_ready(made, "ncclCommSplit");
    });
    const std::scoped_lock no_abort(aborting_);
    is_splitting_ = false;
  }

  /// Whether one of NCCL's kernels has outlasted an abort. Freeing memory would wait for it.
  [[nodiscard]] bool is_stuck() const noexcept {
    return is_aborted_ && !ends_within([&] { return latest_launch().query(); }, abort_patience);
  }

  void require_own_gpu(int current) const {
    if (gpu_ != current) {
      fail("the NCCL communicator is on GPU ", gpu_, " but this thread is on GPU ", current,
           "; call cudaSetDevice(", gpu_, ") first");
    }
  }
  [[nodiscard]] gpu_scope on_own_gpu() const { return {cuda_hooks, gpu_}; }

  /// Collective. Opens a call by comparing it with every other rank's, since NCCL does not notice a
  /// mismatch. It never waits for a GPU.
  hub_message open(const call_signature& signature, std::span<const std::byte> share) {
    require_alive();
    hub_message reply = link_->call(signature, share, [&](auto waited) { check_health(waited); });
    ++calls_;  // So the watchdog leaves time for the calls that say where the ranks parted.
    has_strayed_ = has_strayed_ || reply.flag;
    check_errors();
    if (reply.about == topic::mismatch) {
      fail<communication_error>(reply.text());
    }
    return reply;
  }

  /// Collective. Queues a kernel of NCCL's on `stream`, after all earlier ones.
  template <class Queue>
  void launch(ncclComm_t comm, std::string_view name, cudaStream_t stream, Queue queue) {
    if (link_) {
      link_->begin_transfer();
    }
    const event& oldest = launched_[launches_ % most_in_flight];
    or_abort([&] {
      wait_until([&] {
        if (link_ && !link_->strays().empty()) {
          throw rank_strayed();
        }
        return launches_ < most_in_flight || is_done(oldest.query());
      });
      latest_launch().hold(stream);
      call(comm, name, queue);
      oldest.record(stream);
    });
    ++launches_;
  }

  /// Runs `work`, and aborts if it fails, since the other ranks may be waiting for it.
  template <class Work>
  void or_abort(Work work) {
    try {
      work();
    } catch (const rank_strayed&) {
      ++calls_;
      has_strayed_ = true;
      throw;
    } catch (const error& failure) {
      abort(failure.what());
      throw;
    }
  }

  void require_alive() const {
    home.require_home("communicator");
    if (is_aborted_) {
      fail<communication_error>(aborted_because_);
    }
  }

  [[nodiscard]] ncclComm_t borrowed_comm() const { return all_; }

  home_process home;

 private:
  struct own_team {
    team among;
    ncclComm_t comm = nullptr;
  };

  /// Enough for the rounds of a few units, and far below the thousand or so entries of CUDA's
  /// queue.
  static constexpr std::size_t most_in_flight = 64;
  static constexpr const char* strayed = "the ranks went different ways with transfers queued";

  [[nodiscard]] const event& latest_launch() const {
    return launched_[(launches_ + most_in_flight - 1) % most_in_flight];
  }

  /// Null if the team needs one of its own, and has none yet.
  [[nodiscard]] ncclComm_t comm_for(team among, collective kind) const {
    if (kind == collective::all_to_all || std::cmp_equal(among.size, size_)) {
      return all_;
    }
    const auto found = std::ranges::find(teams_, among, &own_team::among);
    return found != teams_.end() ? found->comm : nullptr;
  }

  ncclComm_t& begin_split(team among) {
    const std::scoped_lock no_abort(aborting_);
    is_splitting_ = true;
    return teams_.emplace_back(own_team{among}).comm;
  }

  [[nodiscard]] std::vector<ncclComm_t> team_comms() {
    std::vector<ncclComm_t> made;
    for (own_team& each : teams_) {
      if (ncclComm_t comm = std::atomic_ref(each.comm).load()) {
        made.push_back(comm);
      }
    }
    return made;
  }

  /// Collective, under the deadline. ncclCommDestroy waits for the other ranks with no limit, so it
  /// is only safe once all are known to be calling it. This stays away from the borrowed
  /// communicator, which the caller may have destroyed by now.
  bool all_are_leaving() noexcept {
    try {
      const auto check = [&](std::chrono::duration<double> waited) {
        if (waited > timeout_ || !link_->failure().empty()) {
          fail<communication_error>("some rank is not leaving");
        }
      };
      return std::uncaught_exceptions() == 0 &&
             link_->call({"destruction"}, {}, check).about == topic::all_joined;
    } catch (const std::exception&) {
      return false;
    }
  }

  /// The watchdog. It aborts only while work is unfinished, since otherwise the caller may be
  /// destroying the communicator, and will learn of a failure at its next call anyway.
  void watch() {
    const std::string doom = reason_to_abort();
    if (const std::uint64_t calls = calls_; std::exchange(calls_seen_, calls) != calls) {
      quiet_for_ = {};
      is_settled_ = false;
    }
    // A caller that is still making calls will come to an error that says more.
    const std::chrono::duration<double> quiet = quiet_for_.waited();
    const bool is_due = quiet > timeout_ || (!doom.empty() && quiet > abort_patience);
    if (is_due && !is_aborted_ && !is_settled_ && has_unfinished_work()) {
      doom.empty() ? link_->raise_alarm() : abort(doom);
    }
  }

  /// Empty unless what is queued can never end. A caller that is in a call is about to learn where
  /// the ranks parted, and is left to.
  [[nodiscard]] std::string reason_to_abort() const {
    if (std::string failure = link_->failure(); !failure.empty() || link_->is_in_call()) {
      return failure;
    }
    if (const std::string strays = link_->strays(); !strays.empty()) {
      return strays + " made another call than the others; its own error says which";
    }
    return has_strayed_ ? strayed : "";
  }

  /// CUDA may keep a query waiting for as long as the caller is stuck in it. So another thread
  /// asks, and until that has had an answer, or has waited long for one, this returns false.
  bool has_unfinished_work() {
    if (!query_.valid()) {
      query_ = std::async(std::launch::async, [this, calls = calls_seen_] {
        return std::pair{calls, cudaSetDevice(gpu_) == cudaSuccess &&
                                    latest_launch().query() == cudaErrorNotReady};
      });
      asked_for_ = {};
    }
    if (query_.wait_for(hub_tick) != std::future_status::ready) {
      return asked_for_.waited() > std::chrono::seconds{30};
    }
    const auto [calls, is_running] = query_.get();
    is_settled_ = calls == calls_seen_ && !is_running && !is_in_nccl_;
    return calls == calls_seen_ && !is_settled_;
  }

  /// Every use of a communicator goes through here, so that an abort on another thread can wait for
  /// it.
  template <class Use>
  ncclResult_t in_nccl(Use use) {
    is_in_nccl_ = true;
    const ncclResult_t result = is_aborted_ || home.is_away() ? ncclSuccess : use();
    if (!is_accepted(result) && !is_aborted_) {
      last_error_ = ncclGetLastError(all_);
    }
    is_in_nccl_ = false;
    require_alive();
    return result;
  }

  /// Makes an NCCL call. On a non-blocking communicator, waits until it has been queued.
  template <class Call>
  void call(ncclComm_t comm, std::string_view name, Call make_call) {
    ++calls_;
    const ncclResult_t result = in_nccl(make_call);
    if (result == ncclInProgress) {
      poll([&] { return is_ready(comm, name); }, [&](auto waited) { check_deadline(waited); });
    } else if (result != ncclSuccess) {
      give_up(concat(name, " gave ", ncclGetErrorString(result), " (", last_error_, ")"));
    }
  }

  bool is_ready(ncclComm_t comm, std::string_view name) {
    const ncclResult_t result = in_nccl([&] {
      ncclResult_t state = ncclSuccess;
      const ncclResult_t asked = ncclCommGetAsyncError(comm, &state);
      return asked != ncclSuccess ? asked : state;
    });
    if (!is_accepted(result)) {
      give_up(concat(name, " gave ", ncclGetErrorString(result), " (", last_error_, ")"));
    }
    return result == ncclSuccess;
  }

  void check_errors() {
    static_cast<void>(is_ready(all_, "a queued collective"));
    for (own_team& each : teams_) {
      if (ncclComm_t comm = std::atomic_ref(each.comm).load()) {
        static_cast<void>(is_ready(comm, "a queued collective"));
      }
    }
  }

  void check_deadline(std::chrono::duration<double> waited) {
    if (const std::string failure = link_ ? link_->failure() : ""; !failure.empty()) {
      give_up(failure);
    }
    if (waited > timeout_) {
      link_ ? link_->raise_alarm()
            : give_up(concat("the other ranks did not answer", within(timeout_)));
    }
  }

  void check_health(std::chrono::duration<double> waited) {
    check_errors();
    check_deadline(waited);
  }

  template <class Done>
  void wait_until(Done done) {
    poll(done, [&](auto waited) { check_health(waited); });
  }

  void give_up(const std::string& reason) {
    abort(reason);
    require_alive();
  }

  ncclComm_t all_;
  std::deque<own_team> teams_;
  std::chrono::duration<double> timeout_;
  int rank_ = 0;
  int size_ = 1;
  int gpu_ = 0;
  agreed_order order_;
  std::string last_error_;

  // The watchdog reads these too.
  /// An event after each of the latest launches.
  std::vector<event> launched_;
  std::atomic<std::uint64_t> launches_ = 0;
  std::atomic<std::uint64_t> calls_ = 0;
  std::atomic<bool> is_in_nccl_ = false;
  std::atomic<bool> has_strayed_ = false;
  std::mutex aborting_;
  bool is_splitting_ = false;
  std::atomic<bool> is_aborted_ = false;
  std::string aborted_because_;

  // These are the watchdog's own.
  std::uint64_t calls_seen_ = 0;
  awake_timer quiet_for_;
  bool is_settled_ = false;
  /// Whether the latest launch was still running after so many calls.
  std::future<std::pair<std::uint64_t, bool>> query_;
  awake_timer asked_for_;

  std::unique_ptr<hub> hub_;
  std::unique_ptr<hub_link> link_;
};

}  // namespace shardstep::detail
