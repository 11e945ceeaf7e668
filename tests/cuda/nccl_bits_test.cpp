// The NCCL adapter moves the right bytes, for the host and for ZeRO.

#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include "comm/contract.hpp"
#include "cuda/nccl_ranks.hpp"
#include "cuda/zero_bits.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

static_assert(ss::communicator<ss::nccl_communicator>);

bool has_gpus_for(int ranks) {
  on_gpu([] {});
  if (ranks > most_nccl_threads()) {
    WARN("skipped: NCCL on " << ranks << " threads; on real GPUs its ranks are processes");
  }
  return ranks <= most_nccl_threads();
}

TEST_CASE("NCCL keeps the communicator's contract, blocking or not") {
  for (const nccl_setup& how :
       {nccl_setup{.size = 1}, {.size = 2, .blocking = false}, {.size = 3}}) {
    const auto launch = [&](int /*size*/, auto /*timeout*/, const rank_work& work) {
      return on_nccl(how, [&](ss::nccl_communicator& ranks, ncclComm_t /*comm*/) {
        return work(ranks, [] {});
      });
    };
    if (has_gpus_for(how.size)) {
      on_gpu([&] { check_data_contract({launch}, how.size); });
    }
  }
}

TEST_CASE("host messages may be longer than the staging buffer, or just too long for one packet") {
  const auto exchange = [](ss::nccl_communicator& ranks, ncclComm_t /*comm*/) {
    const auto rank = static_cast<std::size_t>(ranks.rank());
    for (const std::size_t slot : {224U, 225U, 2'097'153U}) {
      std::vector<std::byte> whole(2 * slot);
      for (std::size_t i = 0; i < whole.size(); ++i) {
        whole[i] = static_cast<std::byte>(i % 251);
      }
      const auto mine = std::span{whole}.subspan(rank * slot, slot);
      std::vector<std::byte> gathered(whole.size());
      ranks.all_gather(mine, gathered);
      std::vector<std::byte> swapped(whole.size());
      ranks.all_to_all(whole, slot, swapped);
      std::vector<std::byte> twice(mine.begin(), mine.end());
      twice.insert(twice.end(), mine.begin(), mine.end());
      std::vector<std::byte> announced = rank == 1 ? whole : std::vector<std::byte>(whole.size());
      ranks.broadcast(announced, 1);
      std::vector<std::byte> sent = rank == 1 ? whole : std::vector<std::byte>(whole.size());
      ss::detail::send_to_first(ranks, sent, 1);
      if (sent != whole || gathered != whole || swapped != twice || announced != whole) {
        return "wrong at " + std::to_string(slot);
      }
    }
    return std::string{"right"};
  };
  if (has_gpus_for(2)) {
    on_gpu([&] { CHECK(on_nccl({}, exchange) == std::vector<std::string>(2, "right")); });
  }
}

TEST_CASE("ranks over NCCL have the CPU's bits at every stage and offload") {
  if (has_gpus_for(2)) {
    using gpu::offload;
    for (const job& run :
         {gpu::job_at(0, 2), gpu::accumulating(gpu::job_at(1, 2, offload::states)),
          gpu::accumulating(gpu::job_at(2, 2)), gpu::job_at(3, 2, offload::weights)}) {
      gpu::check_bits(gpu::eventful(run), nccl_launcher());
    }
  }
}

TEST_CASE("so do groups and replicas") {
  if (has_gpus_for(4)) {
    for (const int replicas : {1, 2}) {
      job run = gpu::job_at(3, 4, replicas == 1 ? gpu::offload::none : gpu::offload::states);
      run.how.options.replicas = replicas;
      run.how.options.group_size = 2;
      gpu::check_bits(gpu::eventful(replicas == 1 ? run : gpu::accumulating(run)), nccl_launcher());
    }
  }
}

TEST_CASE("NCCL's own reduction has them where every sum is exact") {
  if (has_gpus_for(4)) {
    for (const ss::precision_id precision :
         {ss::precision_id::fp32, ss::precision_id::mixed_fp16, ss::precision_id::compact}) {
      job run = gpu::job_at(precision == ss::precision_id::fp32 ? 0 : 3, 4, gpu::offload::none,
                            precision);
      run.gradient = [](const site& at) { return std::round(noise(at) * 16) / 16; };
      run.how.options.replicas = precision == ss::precision_id::compact ? 2 : 1;
      const outcome expected = train(run);
      run.how.options.reduction = ss::reduction_method::native;
      on_gpu([&] {
        CHECK(gpu::difference_in_training(run, expected, &gpu::trainer::finish,
                                          nccl_launcher(false)) == none);
      });
    }
  }
}

TEST_CASE("and between two ranks or two replicas, whose values have only one sum") {
  if (has_gpus_for(2)) {
    gpu::check_native_pairs(nccl_launcher());
  }
}

TEST_CASE("one rank has them too, and so do three on a communicator that does not block") {
  for (const int ranks : {1, 3}) {
    const job run = gpu::job_at(3, ranks);
    if (has_gpus_for(ranks)) {
      on_gpu([&] {
        CHECK(gpu::difference_in_training(run, train(run), gpu::interrupted,
                                          nccl_launcher(ranks == 1)) == none);
      });
    }
  }
}

}  // namespace
}  // namespace test
