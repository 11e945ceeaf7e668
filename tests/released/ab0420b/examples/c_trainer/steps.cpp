// The trainer's only C++20 file. No exception leaves it.

#include "steps.h"

#include <array>
#include <cstdio>
#include <exception>
#include <span>
#include <string>

#include <shardstep/steps.hpp>

namespace {

namespace ss = shardstep;

// Not a string, so that reporting an error cannot fail.
thread_local std::array<char, 512> last_error{};

steps_status report(steps_status status, const std::exception& error) noexcept {
  static_cast<void>(std::snprintf(last_error.data(), last_error.size(), "%s", error.what()));
  return status;
}

template <class Call>
steps_status guarded(const Call& call) noexcept {
  try {
    call();
    return STEPS_OK;
  } catch (const ss::usage_error& error) {
    return report(STEPS_BAD_ARGUMENT, error);
  } catch (const ss::resource_error& error) {
    return report(STEPS_UNAVAILABLE, error);
  } catch (const std::exception& error) {
    return report(STEPS_FAILED, error);
  }
}

template <class T>
std::span<T> array_of(const char* name, T* data, size_t size) {
  if (data == nullptr && size != 0) {
    throw ss::usage_error(std::string{name} + " is NULL; check that it was allocated");
  }
  return {data, size};
}

}  // namespace

steps_status steps_adamw(steps_adamw_rule rule, int64_t step, double grad_scale, size_t size,
                         float* weights, const float* gradient, float* m, float* v) {
  return guarded([&] {
    ss::step(ss::cpu<>{}, ss::adamw{rule.lr, rule.beta1, rule.beta2, rule.eps, rule.weight_decay},
             {.step = step, .grad_scale = grad_scale}, array_of("weights", weights, size),
             array_of("gradient", gradient, size), array_of("m", m, size), array_of("v", v, size));
  });
}

steps_status steps_grad_norm(size_t size, const float* gradient, double* norm) {
  return guarded([&] {
    array_of("norm", norm, 1)[0] = ss::grad_norm(ss::cpu<>{}, array_of("gradient", gradient, size));
  });
}

const char* steps_last_error() { return last_error.data(); }
