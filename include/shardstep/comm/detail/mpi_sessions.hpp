#pragma once

// The sessions of this process that some rank has yet to leave.

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <shardstep/comm/detail/mpi_session.hpp>

namespace shardstep::detail {

class mpi_sessions {
 public:
  /// Keeps `session` until every rank has left it. MPICH has room for only about 2,000
  /// communicators, so this also frees those of earlier sessions that have ended. Ranks may do
  /// that at different times: MPI_Comm_free is collective in name, but Open MPI and MPICH never
  /// wait.
  static void keep(std::shared_ptr<mpi_session> session) {
    static mpi_sessions* const all = until_finalize();
    const std::scoped_lock lock(all->mutex_);
    all->sessions_.push_back(std::move(session));
    std::erase_if(all->sessions_, [](const std::shared_ptr<mpi_session>& earlier) {
      return earlier->released && earlier->channel.has_ended_cleanly() &&
             earlier->free_communicators();
    });
  }

 private:
  /// MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF while MPI still works, which
  /// serves as a callback.
  static mpi_sessions* until_finalize() {
    const auto on_delete = [](MPI_Comm /*self*/, int /*key*/, void* value, void* /*extra*/) {
      const std::unique_ptr<mpi_sessions> all(static_cast<mpi_sessions*>(value));
      for (const std::shared_ptr<mpi_session>& session : all->sessions_) {
        session->leave(has_finished);
      }
      for (const std::shared_ptr<mpi_session>& session : all->sessions_) {
        session->wait_for_all_to_leave();
      }
      return MPI_SUCCESS;
    };
    auto all = std::make_unique<mpi_sessions>();
    int key = MPI_KEYVAL_INVALID;
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr),
              "MPI_Comm_create_keyval");
    check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, all.get()), "MPI_Comm_set_attr");
    MPI_Comm_free_keyval(&key);
    return all.release();
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<mpi_session>> sessions_;
};

}  // namespace shardstep::detail
