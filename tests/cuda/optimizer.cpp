#include "cuda/optimizer.hpp"

#include <stdexcept>
#include <type_traits>
#include <utility>
#include <variant>

#include <shardstep/cuda.cuh>

namespace test::gpu {
namespace {

/// The kernel of a backward pass, one element at a time.
template <class T>
struct add_scaled {
  struct shared {};

  T* gradient;
  const float* values;
  std::size_t begin;
  std::size_t end;
  float scale;

  template <class Group>
  SHARDSTEP_INLINE void operator()(const Group& group, shared& /*memory*/) const {
    using lane = ss::detail::gpu_scalar_lane;
    group.each_thread([&](unsigned thread) {
      for (std::size_t i = begin + thread; i < end; i += ss::detail::threads_per_group) {
        (lane::load(gradient + i) + lane::load(values + i) * scale).store(gradient + i);
      }
    });
  }
};

template <class T>
struct typed_unit final : unit {
  typed_unit(ss::unit_view<T> held, const ss::cuda& on) : view(std::move(held)), device(on) {}

  void widen(ss::tensor_id tensor, float* to) const override {
    ss::convert(device, std::span<const T>{view[tensor]}, std::span{to, view[tensor].size()});
  }

  void add([[maybe_unused]] ss::tensor_id tensor, [[maybe_unused]] ss::index_range range,
           [[maybe_unused]] const float* values, [[maybe_unused]] float scale) override {
    if constexpr (std::is_const_v<T>) {
      throw std::logic_error("these are weights");
    } else {
      ss::detail::launch(device.stream, 1,
                         add_scaled<T>{view[tensor].data(), values, range.begin, range.end, scale});
    }
  }

  ss::unit_view<T> view;
  ss::cuda device;
};

template <class Rule, class Precision>
class typed_optimizer final : public optimizer {
  using element = typename Precision::working;

 public:
  typed_optimizer(const setup& how, ss::communicator_ref ranks, cudaStream_t queue)
      : real_(how.layout, std::get<Rule>(how.rule), ss::zero_stage{how.stage}, ranks, how.options,
              ss::cuda{.stream = queue}) {}

  ss::detail::engine& engine() override { return engine_of(real_); }
  void initialize(const filler& fill) override { real_.initialize(fill); }
  handle gather(ss::unit_id id) override {
    return handle(new typed_unit<const element>(real_.gather(id), real_.device()));
  }
  handle gradients(ss::unit_id id) override {
    return handle(new typed_unit<element>(real_.gradients(id), real_.device()));
  }
  void reduce(handle gradients) override {
    real_.reduce(std::move(dynamic_cast<typed_unit<element>&>(*gradients).view));
  }
  ss::step_report step(ss::step_options options) override { return real_.step(options); }
  void discard_gradients() override { real_.discard_gradients(); }
  void read(ss::tensor_id tensor, std::span<float> values) override {
    real_.read(tensor, 0, values);
  }
  void write(ss::tensor_id tensor, std::span<const float> values) override {
    real_.write(tensor, 0, values);
  }
  void read_state(std::size_t state, ss::tensor_id tensor, std::span<float> values) override {
    real_.read_state(state, tensor, 0, values);
  }
  void set_lr(double lr) override { real_.set_lr(lr); }
  [[nodiscard]] double loss_scale() const override { return real_.loss_scale(); }
  [[nodiscard]] std::int64_t step_count() const override { return real_.step_count(); }
  [[nodiscard]] ss::memory_plan memory() const override { return real_.memory(); }

 private:
  ss::sharded_optimizer<Rule, Precision, ss::zero_stage, ss::cuda> real_;
};

}  // namespace

std::unique_ptr<optimizer> make_optimizer(const setup& how, ss::communicator_ref ranks,
                                          cudaStream_t queue) {
  const auto make = [&]<class Rule, class Precision>(Rule /*rule*/, Precision /*policy*/) {
    return std::unique_ptr<optimizer>(new typed_optimizer<Rule, Precision>(how, ranks, queue));
  };
  switch (how.precision) {
    case ss::precision_id::mixed_fp16:
      return make(ss::adamw{}, ss::precision::mixed_fp16{});
    case ss::precision_id::split:
      return make(ss::lion{}, ss::precision::split{});
    case ss::precision_id::pure_bf16:
      return make(ss::lion{}, ss::precision::pure_bf16{});
    case ss::precision_id::compact:
      return make(ss::adamw{}, ss::precision::compact{});
    default:
      return make(ss::lion{}, ss::precision::fp32{});
  }
}

}  // namespace test::gpu
