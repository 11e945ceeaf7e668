#include "floor.hpp"

#include <algorithm>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/core/text.hpp>
#include <shardstep/cpu/parallel.hpp>

namespace bench {
namespace {

namespace ss = shardstep;

struct loop_set {
  std::size_t vector_bytes;
  floor_loop read;
  floor_loop update;

  template <std::size_t Bytes>
  static loop_set of() {
    return {Bytes, floor_loops<Bytes>::read, floor_loops<Bytes>::update};
  }
};

/// The two widest vectors that this CPU has, whichever ISA the step is held to.
std::vector<loop_set> widest_loops() {
#if defined(__x86_64__)
  if (ss::detail::cpu_supports(ss::isa_id::avx512)) {
    return {loop_set::of<64>(), loop_set::of<32>()};
  }
  if (ss::detail::cpu_supports(ss::isa_id::avx2)) {
    return {loop_set::of<32>(), loop_set::of<16>()};
  }
#endif
  return {loop_set::of<16>()};
}

/// Each of `tricks` at each width, on the threads and the split that a step has.
std::vector<contender> entrants(floor_loop loop_set::* pass, const raw_arrays& arrays,
                                std::size_t size, int threads,
                                const std::vector<loop_tricks>& tricks) {
  std::vector<contender> all;
  for (const loop_set& loops : widest_loops()) {
    for (const loop_tricks& these : tricks) {
      std::string name = ss::detail::concat(
          loops.vector_bytes, "B x", these.stretches,
          these.level > 0 ? ss::detail::concat(" L", these.level, "+", these.ahead) : "",
          these.streaming ? " streaming" : "");
      all.push_back({std::move(name), size, [=, loop = loops.*pass] {
                       ss::detail::in_parallel(ss::cpu<>{threads}, size, [&](ss::part share) {
                         loop(arrays, share.of(size).begin, share.of(size).end, these);
                       });
                     }});
    }
  }
  return all;
}

/// Times everyone in turn and drops the slowest third, until `places` are left. A contender is
/// judged by its best time, since noise only slows it.
std::vector<contender> race(std::vector<contender> field, std::size_t places) {
  for (contender& each : field) {
    each.sample();
  }
  while (field.size() > places) {
    for (contender& each : field) {
      each.sample();
    }
    std::ranges::sort(field, {},
                      [](const contender& c) { return std::ranges::min(c.ns_per_parameter); });
    field.resize(std::max(places, field.size() * 2 / 3));
  }
  for (contender& each : field) {
    each.ns_per_parameter.clear();
  }
  return field;
}

}  // namespace

contender fastest_read(const std::byte* array, std::size_t size, int threads) {
  const std::vector<loop_tricks> tricks{{},        {.stretches = 2}, {.stretches = 4}, {1, 1024},
                                        {1, 2048}, {2, 2048},        {1, 1024, 4}};
  return race(entrants(&loop_set::read, {.gradient = array}, size, threads, tricks), 1)[0];
}

std::vector<contender> fastest_floors(const raw_arrays& arrays, std::size_t size, int threads,
                                      bool norm_first) {
  std::vector<loop_tricks> tricks{{}, {.stretches = 2}, {1, 128}, {1, 512}, {2, 256}, {2, 512}};
  if (arrays.working != nullptr) {
    for (loop_tricks& each : tricks) {
      each.streaming = true;
    }
    tricks.insert(tricks.end(), {{}, {2, 512}});
  }
  std::vector<contender> floors =
      race(entrants(&loop_set::update, arrays, size, threads, tricks), 2);
  if (norm_first) {
    const contender read = fastest_read(arrays.gradient, size, threads);
    for (contender& each : floors) {
      each.name = read.name + ", then " + each.name;
      each.run = [first = read.run, second = each.run] {
        first();
        second();
      };
    }
  }
  return floors;
}

}  // namespace bench
