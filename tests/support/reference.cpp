#include "support/reference.hpp"

#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <variant>

#include "support/half_reference.hpp"

namespace test {
namespace {

namespace ss = shardstep;

struct element {
  float w, g, m, v;
};

float single(double value) { return static_cast<float>(value); }

/// Returns the function that updates one element at step t.
template <class Adam>
auto adam_without_decay(const Adam& rule, double t) {
  const float step_size = single(rule.lr / (1 - std::pow(rule.beta1, t)));
  const float correction = single(1 / std::sqrt(1 - std::pow(rule.beta2, t)));
  return [=](element& x) {
    x.m = single(rule.beta1) * x.m + single(1 - rule.beta1) * x.g;
    x.v = single(rule.beta2) * x.v + single(1 - rule.beta2) * x.g * x.g;
    x.w -= step_size * (x.m / (std::sqrt(x.v) * correction + single(rule.eps)));
  };
}

auto equations(const ss::adam& rule, double t) {
  return [=, adam = adam_without_decay(rule, t)](element& x) {
    x.g += single(rule.weight_decay) * x.w;
    adam(x);
  };
}

auto equations(const ss::adamw& rule, double t) {
  return [=, adam = adam_without_decay(rule, t)](element& x) {
    x.w *= single(1 - rule.lr * rule.weight_decay);
    adam(x);
  };
}

auto equations(const ss::lion& rule, double /*t*/) {
  return [=](element& x) {
    const float blend = single(rule.beta1) * x.m + single(1 - rule.beta1) * x.g;
    const float sign = blend == 0 || std::isnan(blend) ? blend : std::copysign(1.0F, blend);
    x.w = single(1 - rule.lr * rule.weight_decay) * x.w - single(rule.lr) * sign;
    x.m = single(rule.beta2) * x.m + single(1 - rule.beta2) * x.g;
  };
}

auto equations(const ss::adagrad& rule, double t) {
  return [=](element& x) {
    x.g += single(rule.weight_decay) * x.w;
    x.m += x.g * x.g;
    x.w -= single(rule.lr / (1 + (t - 1) * rule.lr_decay)) *
           (x.g / (std::sqrt(x.m) + single(rule.eps)));
  };
}

float flushed(float state) {
  return std::fabs(state) < std::numeric_limits<float>::min() ? 0.0F : state;
}

}  // namespace

tensor reference_step(const any_rule& rule, const ss::step_context& context, tensor before) {
  const auto apply = [&]<class Rule>(Rule scaled) {
    scaled.lr *= before.factors.lr_factor;
    scaled.weight_decay *= before.factors.decay_factor;
    const auto update = equations(scaled, static_cast<double>(context.step));
    for (std::size_t i = 0; i < before.size(); ++i) {
      element x{before.weights[i], before.gradient[i] * single(context.grad_scale),
                flushed(before.m[i]), flushed(before.v[i])};
      update(x);
      before.weights.set(i, x.w);
      before.m.set(i, x.m);
      before.v.set(i, Rule::state_count == 2 ? x.v : before.v[i]);
    }
  };
  std::visit(apply, rule);
  if (before.working.type() != format::fp32) {
    before.working = reference_convert(before.weights, before.working.type());
  }
  return before;
}

buffer reference_convert(const buffer& from, format type) {
  const half_reference& source = half_reference::of(from.type());
  const half_reference& target = half_reference::of(type);
  buffer to(type, from.size());
  for (std::size_t i = 0; i < from.size(); ++i) {
    const float value = with_type(from.type(), [&]<class T>(T) {
      if constexpr (ss::detail::half_type<T>) {
        return source.widen(from.as<T>()[i].bits());
      } else {
        return from.as<T>()[i];
      }
    });
    with_type(type, [&]<class T>(T) {
      if constexpr (ss::detail::half_type<T>) {
        to.as<T>()[i] = T::from_bits(target.narrow(value));
      } else {
        to.as<T>()[i] = value;
      }
    });
  }
  return to;
}

double true_norm(const buffer& gradient) {
  long double sum = 0;
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    const long double value = gradient[i];
    sum += value * value;
  }
  return static_cast<double>(std::sqrt(sum));
}

double reference_norm(const buffer& gradient) {
  double total = 0;  // Exact while the block sums are few and alike.
  for (std::size_t start = 0; start < gradient.size(); start += 256) {
    std::array<float, 32> columns{};
    for (std::size_t i = start; i < start + 256 && i < gradient.size(); ++i) {
      columns.at(i % 32) += gradient[i] * gradient[i];
    }
    for (std::size_t half = 16; half > 0; half /= 2) {
      for (std::size_t i = 0; i < half; ++i) {
        columns.at(i) += columns.at(i + half);
      }
    }
    total += columns[0];
  }
  return std::sqrt(total);
}

}  // namespace test
