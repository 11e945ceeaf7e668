#include "floor_loops.hpp"

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace bench {
namespace {

constexpr std::size_t vector_bytes = FLOOR_VECTOR_BYTES;
constexpr std::size_t line_bytes = 64;
/// The elements of one cache line of a 16-bit array.
constexpr std::size_t group = line_bytes / 2;

using vector [[gnu::vector_size(vector_bytes), gnu::may_alias]] = std::uint64_t;

vector load(const std::byte* from) { return *reinterpret_cast<const vector*>(from); }
void store(std::byte* to, vector value) { *reinterpret_cast<vector*>(to) = value; }

void stream(std::byte* to, vector value) {
#if defined(__AVX__)
  asm("vmovntdq %1, %0" : "=m"(*reinterpret_cast<vector*>(to)) : "v"(value));
#elif defined(__x86_64__)
  asm("movntdq %1, %0" : "=m"(*reinterpret_cast<vector*>(to)) : "x"(value));
#else
  store(to, value);  // Arm cores detect a write-only stream by themselves.
#endif
}

/// Hides a value from the optimiser, so that the loads and stores around it must stay.
vector hidden(vector value) {
  asm volatile("" : "+m"(value));
  return value;
}

/// Calls `body(i)` for each `Step` elements, taking the stretches in turn.
template <std::size_t Step, class Body>
void walk(std::size_t begin, std::size_t end, std::size_t stretches, Body body) {
  if (stretches == 1) {
    for (std::size_t i = begin; i < end; i += Step) {
      body(i);
    }
    return;
  }
  const std::size_t length = (end - begin) / stretches;
  for (std::size_t first = begin; first < begin + length; first += Step) {
    for (std::size_t i = first; i < end; i += length) {
      body(i);
    }
  }
}

/// Prefetches a group of elements of `ElementBytes` each, which may lie past the array's end.
template <int Level, std::size_t ElementBytes>
[[gnu::always_inline]] inline void prefetch(const std::byte* array, std::size_t i) {
  const auto address = reinterpret_cast<std::uintptr_t>(array) + (i * ElementBytes);
  for (std::size_t offset = 0; offset < group * ElementBytes; offset += line_bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its array
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 4 - Level);
  }
}

template <int Level>
[[gnu::flatten]] void read_loop(const raw_arrays& arrays, std::size_t begin, std::size_t end,
                                loop_tricks tricks) {
  const std::byte* const gradient = arrays.gradient;
  vector seen{};
  walk<2 * group>(begin, end, tricks.stretches, [&](std::size_t i) {
    if constexpr (Level > 0) {
      prefetch<Level, 2>(gradient, i + tricks.ahead);
      prefetch<Level, 2>(gradient, i + tricks.ahead + group);
    }
    vector lines{};
#pragma GCC unroll 8
    for (std::size_t offset = 0; offset < 2 * line_bytes; offset += vector_bytes) {
      lines |= load(gradient + (2 * i) + offset);
    }
    seen |= lines;
  });
  hidden(seen);
}

enum class output : std::uint8_t { none, stored, streamed };

/// Moves the vector of 16-bit elements at `i`, or the two vectors of fp32 elements.
template <std::size_t Updated, output Output>
void move_vector(const raw_arrays& arrays, std::size_t i, vector zero) {
  const std::byte* const from = arrays.gradient + ((Output == output::none ? 4 : 2) * i);
  const vector gradient =
      Output == output::none ? load(from) | load(from + vector_bytes) : load(from);
#pragma GCC unroll 3
  for (std::size_t k = 0; k < Updated; ++k) {
    std::byte* const pair = arrays.updated[k] + (4 * i);
    store(pair, load(pair) ^ (gradient & zero));
    store(pair + vector_bytes, load(pair + vector_bytes) ^ (gradient & zero));
  }
  if constexpr (Output != output::none) {
    (Output == output::streamed ? stream : store)(arrays.working + (2 * i), gradient);
  }
}

template <std::size_t Updated, output Output, int Level>
[[gnu::flatten]] void update_loop(const raw_arrays& arrays, std::size_t begin, std::size_t end,
                                  loop_tricks tricks) {
  const vector zero = hidden(vector{});
  // The copy of `arrays` cannot alias the stores, so its pointers stay in registers.
  walk<group>(begin, end, tricks.stretches, [=](std::size_t i) {
    if constexpr (Level > 0) {
      prefetch<Level, Output == output::none ? 4 : 2>(arrays.gradient, i + tricks.ahead);
#pragma GCC unroll 3
      for (std::size_t k = 0; k < Updated; ++k) {
        prefetch<Level, 4>(arrays.updated[k], i + tricks.ahead);
      }
      if constexpr (Output == output::stored) {
        prefetch<Level, 2>(arrays.working, i + tricks.ahead);
      }
    }
#pragma GCC unroll 4
    for (std::size_t offset = 0; offset < group; offset += vector_bytes / 2) {
      move_vector<Updated, Output>(arrays, i + offset, zero);
    }
  });
#if defined(__x86_64__)
  if constexpr (Output == output::streamed) {
    _mm_sfence();
  }
#endif
}

template <std::size_t Updated, int Level>
floor_loop update_loop_for(const raw_arrays& arrays, bool streaming) {
  if (arrays.working == nullptr) {
    return update_loop<Updated, output::none, Level>;
  }
  return streaming ? update_loop<Updated, output::streamed, Level>
                   : update_loop<Updated, output::stored, Level>;
}

template <int Level>
floor_loop update_loop_at(const raw_arrays& arrays, bool streaming) {
  if (arrays.updated[1] == nullptr) {
    return update_loop_for<1, Level>(arrays, streaming);
  }
  return arrays.updated[2] != nullptr ? update_loop_for<3, Level>(arrays, streaming)
                                      : update_loop_for<2, Level>(arrays, streaming);
}

}  // namespace

template <std::size_t VectorBytes>
void floor_loops<VectorBytes>::read(const raw_arrays& arrays, std::size_t begin, std::size_t end,
                                    loop_tricks tricks) {
  constexpr floor_loop by_level[]{read_loop<0>, read_loop<1>, read_loop<2>};
  by_level[tricks.level](arrays, begin, end, tricks);
}

template <std::size_t VectorBytes>
void floor_loops<VectorBytes>::update(const raw_arrays& arrays, std::size_t begin, std::size_t end,
                                      loop_tricks tricks) {
  const floor_loop by_level[]{update_loop_at<0>(arrays, tricks.streaming),
                              update_loop_at<1>(arrays, tricks.streaming),
                              update_loop_at<2>(arrays, tricks.streaming)};
  by_level[tricks.level](arrays, begin, end, tricks);
}

template struct floor_loops<vector_bytes>;

}  // namespace bench
