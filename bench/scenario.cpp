#include "scenario.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include <shardstep/core/text.hpp>
#include <shardstep/cpu/device.hpp>

namespace bench {
namespace {

using ss::precision_id;
using ss::detail::concat;

constexpr std::size_t kibi = 1024;
constexpr std::size_t mebi = kibi * kibi;
constexpr std::array sizes{kibi, 32 * kibi, 256 * kibi, mebi, 16 * mebi, headline_size, 128 * mebi};
constexpr std::array<ss::any_rule, 4> rules{ss::adamw{}, ss::adam{}, ss::lion{}, ss::adagrad{}};
constexpr std::array precisions{precision_id::fp32, precision_id::mixed_bf16,
                                precision_id::mixed_fp16};

std::size_t state_count(const ss::any_rule& rule) {
  return std::visit([](const auto& r) { return r.state_count; }, rule);
}

std::string size_name(std::size_t size) {
  if (size % kibi != 0) {
    return concat(size / small_tensor_size, "x", small_tensor_size);
  }
  return size % mebi == 0 ? concat(size / mebi, "M") : concat(size / kibi, "K");
}

std::vector<ss::isa_id> runnable_isas() {
  std::vector isas{ss::isa_id::avx512, ss::isa_id::avx2, ss::isa_id::neon, ss::isa_id::scalar};
  std::erase_if(isas, [](ss::isa_id isa) { return !ss::cpu<>::can_run(isa); });
  return isas;
}

/// 1, 2, 4 and so on, and all.
std::vector<int> thread_counts() {
  const int all = ss::cpu<>{}.thread_count();
  std::vector<int> counts;
  for (int count = 1; count < all; count *= 2) {
    counts.push_back(count);
  }
  counts.push_back(all);
  return counts;
}

/// The point from which each axis is varied: an fp32 update or a whole mixed-precision step.
scenario headline(const ss::any_rule& rule, precision_id precision) {
  const ss::cpu<> device;
  return {rule,          precision,           precision != precision_id::fp32,
          headline_size, device.active_isa(), device.thread_count()};
}

/// Each of `bases` with each of `values` in one field.
template <class Field, class Values>
std::vector<scenario> vary(const std::vector<scenario>& bases, Field scenario::* field,
                           const Values& values) {
  std::vector<scenario> varied;
  for (scenario each : bases) {
    for (const Field& value : values) {
      each.*field = value;
      varied.push_back(each);
    }
  }
  return varied;
}

}  // namespace

std::string scenario::rule_and_precision() const {
  constexpr std::array names{"fp32", "bf16", "fp16"};
  return concat(std::visit([](const auto& r) { return r.name; }, rule), "/",
                names.at(static_cast<std::size_t>(precision)));
}

std::string scenario::name() const {
  constexpr std::array names{"floor",    "slices",  "separate", "paged",
                             "shuffled", "tenfold", "denormals"};
  return concat(names.at(static_cast<std::size_t>(against)), whole_step ? "/whole/" : "/update/",
                rule_and_precision(), "/", ss::name_of(isa), "/", size_name(size),
                "/threads:", threads);
}

std::size_t scenario::bytes_moved() const {
  // A 16-bit gradient read and a 16-bit weight written weigh the same as an fp32 gradient read.
  const std::size_t norm = precision == precision_id::fp32 ? 4 : 2;
  return (whole_step ? norm : 0) + 4 + (2 * sizeof(float) * (1 + state_count(rule)));
}

std::size_t scenario::bytes_allocated() const {
  const bool one_tensor = against == comparison::floor || against == comparison::tenfold;
  return (one_tensor ? 1 : 3) * size * sizeof(float) * (2 + state_count(rule));
}

std::vector<scenario> scenarios(bool full) {
  std::vector<scenario> all;
  std::set<std::string> names;
  const auto add = [&](const std::vector<scenario>& more) {
    std::ranges::copy_if(more, std::back_inserter(all),
                         [&](const scenario& s) { return names.insert(s.name()).second; });
  };

  std::vector<scenario> headlines;
  for (const precision_id precision : precisions) {
    for (const ss::any_rule& rule : rules) {
      headlines.push_back(headline(rule, precision));
    }
  }
  add(headlines);

  const std::vector adamw{headline(ss::adamw{}, precision_id::fp32),
                          headline(ss::adamw{}, precision_id::mixed_bf16)};
  add(vary(adamw, &scenario::isa, runnable_isas()));
  add(vary(adamw, &scenario::threads, thread_counts()));
  add(vary(adamw, &scenario::size, sizes));
  add(vary(vary(adamw, &scenario::size, std::array{10'000 * small_tensor_size}), &scenario::against,
           std::array{comparison::slices, comparison::separate, comparison::paged,
                      comparison::shuffled}));
  add(vary(adamw, &scenario::against, std::array{comparison::denormals}));
  add(vary(vary(adamw, &scenario::size, std::array{10 * headline_size}), &scenario::against,
           std::array{comparison::tenfold}));

  if (full) {
    std::vector<scenario> product = vary(headlines, &scenario::whole_step, std::array{false, true});
    std::erase_if(product, [](const scenario& s) {
      return s.whole_step && s.precision == precision_id::fp32;
    });
    product = vary(vary(product, &scenario::isa, runnable_isas()), &scenario::size, sizes);
    add(vary(product, &scenario::threads, thread_counts()));
  }
  return all;
}

}  // namespace bench
