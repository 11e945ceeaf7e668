// Ranks of any kind, and those that are threads. The caller starts the threads, since `run_ranks`
// ends the process if one of its own never returns.

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include <shardstep/comm/threads.hpp>

#include "handles.hpp"

namespace shardstep::detail::c {
extern "C" {

shardstep_status shardstep_ranks_create_threads(int count, double timeout,
                                                shardstep_ranks** ranks) {
  return guarded([&] {
    non_null("the place for the new handles", ranks);
    std::vector<std::unique_ptr<shardstep_ranks>> all;
    for (auto& each : thread_communicator::create(count, with_timeout<thread_options>(timeout))) {
      all.push_back(ranks_over(std::make_shared<thread_communicator>(std::move(each))));
    }
    std::ranges::transform(all, ranks, [](auto& made) { return made.release(); });
  });
}

void shardstep_ranks_destroy(shardstep_ranks* ranks) { delete ranks; }

int shardstep_rank(const shardstep_ranks* ranks) {
  int rank = -1;
  guarded([&] { rank = non_null("ranks", ranks)->ref.rank(); });
  return rank;
}

int shardstep_rank_count(const shardstep_ranks* ranks) {
  int count = -1;
  guarded([&] { count = non_null("ranks", ranks)->ref.size(); });
  return count;
}

shardstep_status shardstep_ranks_all_gather(shardstep_ranks* ranks, const void* mine, size_t bytes,
                                            void* all) {
  return guarded([&] {
    const communicator_ref ref = non_null("ranks", ranks)->ref;
    const auto sent = array_of<const std::byte>("mine", mine, bytes);
    ref.all_gather(sent, array_of<std::byte>("all", all, tensor_shape{ref.size(), bytes}.size()));
  });
}

shardstep_status shardstep_ranks_abort(shardstep_ranks* ranks, const char* reason) {
  return guarded([&] {
    non_null("ranks", ranks);
    ranks->abort(ranks->owner.get(), non_null("the reason", reason));
  });
}
}
}  // namespace shardstep::detail::c
