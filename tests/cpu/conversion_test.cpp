#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <shardstep/steps.hpp>

#include "support/calls.hpp"
#include "support/catch.hpp"
#include "support/half_reference.hpp"
#include "support/isas.hpp"
#include "support/reference.hpp"

namespace {

namespace ss = shardstep;
using test::buffer;
using test::format;

buffer every_value_of(format type) {
  buffer values(type, std::size_t{1} << 16U);
  test::with_type(type, [&]<class T>(T) {
    if constexpr (ss::detail::half_type<T>) {
      std::uint16_t bits = 0;
      std::ranges::generate(values.as<T>(), [&] { return T::from_bits(bits++); });
    }
  });
  return values;
}

/// Every float that is hard to narrow, padded so that none is left to a scalar tail.
buffer hard_cases_of(format type) {
  std::vector<float> values = test::half_reference::of(type).hard_cases();
  values.resize(values.size() + ss::block_size);
  return {format::fp32, values};
}

void require_conversion(const buffer& from, format type) {
  const buffer expected = test::reference_convert(from, type);
  for (const test::device& device : test::every_isa()) {
    INFO(test::name_of(device) << ", " << name_of(from.type()) << " to " << name_of(type));
    buffer to(type, from.size());
    test::convert(device, from, to);
    REQUIRE(difference(to, expected, &from) == test::none);
  }
}

void average(const test::device& device, const buffer& stacked, buffer& to, bool accumulate) {
  test::with_type(stacked.type(), [&]<class From>(From) {
    const ss::detail::stacked_arrays<From> arrays{stacked.as<From>().data(), to.size(),
                                                  stacked.size() / to.size()};
    test::with_type(to.type(), [&]<class To>(To) {
      ss::detail::backend<test::device>::average(device, arrays, to.as<To>(), accumulate);
    });
  });
}

}  // namespace

TEST_CASE("all 65,536 values of each 16-bit type convert to every format", "[isa]") {
  for (const format from : test::half_formats) {
    for (const format to : test::all_formats) {
      require_conversion(every_value_of(from), to);
    }
  }
}

TEST_CASE("every tie and its neighbours, infinities, NaNs and subnormals narrow", "[isa]") {
  for (const format type : test::half_formats) {
    require_conversion(hard_cases_of(type), type);
  }
}

TEST_CASE("a step narrows the master weights as a conversion does", "[isa]") {
  for (const format type : test::half_formats) {
    const test::recipe how{ss::lion{.lr = 0}, type};
    const buffer masters = hard_cases_of(type);
    const buffer expected = test::reference_convert(masters, type);
    test::tensor before = test::fresh_tensor(how, masters.size(), 0.0F, 0.0F);
    before.weights = masters;
    for (const test::device& device : test::every_isa()) {
      INFO(test::name_of(device) << ", " << name_of(how));
      test::tensor tensor = before;
      test::step(device, how.rule, {.step = 1}, tensor);
      REQUIRE(difference(tensor.working, expected, &masters) == test::none);
    }
  }
}

TEST_CASE("a conversion of any length stays inside its buffers", "[isa]") {
  for (const format from_type : test::all_formats) {
    const buffer values(from_type, test::random_floats(1, 67));
    for (const format to_type : test::all_formats) {
      const buffer expected = test::reference_convert(values, to_type);
      for (const test::device& device : test::every_isa()) {
        INFO(test::name_of(device) << ", " << name_of(from_type) << " to " << name_of(to_type));
        for (std::size_t size = 0; size <= values.size(); ++size) {
          CAPTURE(size);
          buffer to(to_type, size, size % 13);
          test::convert(device, values.first(size, size % 11), to);
          REQUIRE(difference(to, expected, &values) == test::none);
        }
      }
    }
  }
}

TEST_CASE("an average is summed in fp32 in order, and rounded once", "[isa]") {
  constexpr std::size_t size = 301;
  const bool accumulate = GENERATE(false, true);
  for (const format from_type : test::all_formats) {
    const buffer stacked(from_type, test::random_floats(1, 3 * size), 1);
    for (const format to_type : test::all_formats) {
      const buffer before(to_type, test::random_floats(2, size), 3);
      buffer exact(format::fp32, size);
      for (std::size_t i = 0; i < size; ++i) {
        const float mean = (stacked[i] + stacked[size + i] + stacked[(2 * size) + i]) / 3;
        exact.set(i, accumulate ? before[i] + mean : mean);
      }
      for (const test::device& device : test::every_isa()) {
        INFO(test::name_of(device) << ", " << name_of(from_type) << " to " << name_of(to_type));
        buffer to = before;
        average(device, stacked, to, accumulate);
        REQUIRE(difference(to, test::reference_convert(exact, to_type), &exact) == test::none);
      }
    }
  }
}
