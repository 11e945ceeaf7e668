#include "zero/optimizer.hpp"

#include <stdexcept>
#include <type_traits>
#include <utility>
#include <variant>

namespace test {
namespace {

template <class T, class Use>
auto with_span(std::span<T> tensor, Use use) {
  return use(tensor);
}
template <class... Spans, class Use>
auto with_span(const std::variant<Spans...>& tensor, Use use) {
  return std::visit(use, tensor);
}

template <class View>
struct handle_of final : unit_handle {
  explicit handle_of(View&& held) : view(std::move(held)) {}

  [[nodiscard]] ss::unit_id unit() const override { return view.unit(); }
  [[nodiscard]] const void* address(ss::tensor_id tensor) const override {
    return with_span(view[tensor], [](auto span) -> const void* { return span.data(); });
  }
  [[nodiscard]] std::vector<float> values(ss::tensor_id tensor) const override {
    return with_span(view[tensor],
                     [](auto span) { return std::vector<float>(span.begin(), span.end()); });
  }
  void add(ss::tensor_id tensor, std::span<const float> values) override {
    with_span(view[tensor], [&]<class T>(std::span<T> span) {
      if constexpr (std::is_const_v<T>) {
        throw std::logic_error("these are weights");
      } else {
        for (std::size_t i = 0; i < span.size(); ++i) {
          span[i] = static_cast<T>(static_cast<float>(span[i]) + values[i]);
        }
      }
    });
  }
  void release() override { view.release(); }

  View view;
};

template <class Optimizer>
class adapter final : public optimizer {
  using weights = handle_of<typename Optimizer::weights_view>;
  using open_gradients = handle_of<typename Optimizer::gradients_view>;

 public:
  explicit adapter(Optimizer&& real) : real_(std::move(real)) {}

  ss::detail::engine& engine() override { return engine_of(real_); }
  void initialize(const filler& fill) override { real_.initialize(fill); }
  handle gather(ss::unit_id unit) override { return handle(new weights(real_.gather(unit))); }
  handle gradients(ss::unit_id unit) override {
    return handle(new open_gradients(real_.gradients(unit)));
  }
  void reduce(const handle& gradients) override {
    real_.reduce(std::move(dynamic_cast<open_gradients&>(*gradients).view));
  }
  ss::step_report step(ss::step_options options) override { return real_.step(options); }
  void discard_gradients() override { real_.discard_gradients(); }
  void read(ss::tensor_id tensor, std::size_t first, std::span<float> values) override {
    real_.read(tensor, first, values);
  }
  void write(ss::tensor_id tensor, std::size_t first, std::span<const float> values) override {
    real_.write(tensor, first, values);
  }
  void read_state(std::size_t state, ss::tensor_id tensor, std::size_t first,
                  std::span<float> values) override {
    real_.read_state(state, tensor, first, values);
  }
  void write_state(std::size_t state, ss::tensor_id tensor, std::size_t first,
                   std::span<const float> values) override {
    real_.write_state(state, tensor, first, values);
  }
  void set_step_count(std::int64_t steps) override { real_.set_step_count(steps); }
  void set_steps_of(ss::tensor_id tensor, std::int64_t steps) override {
    real_.set_steps_of(tensor, steps);
  }
  [[nodiscard]] std::int64_t steps_of(ss::tensor_id tensor) const override {
    return real_.steps_of(tensor);
  }
  void set_lr(double lr) override { real_.set_lr(lr); }
  [[nodiscard]] double lr() const override { return real_.lr(); }
  [[nodiscard]] double loss_scale() const override { return real_.loss_scale(); }
  [[nodiscard]] std::int64_t step_count() const override { return real_.step_count(); }
  [[nodiscard]] ss::memory_plan memory() const override { return real_.memory(); }
  [[nodiscard]] std::string file_io() const override { return real_.file_io(); }
  [[nodiscard]] std::string exchange() const override { return real_.exchange(); }
  [[nodiscard]] ss::traffic_counters traffic() const override { return real_.traffic(); }
  [[nodiscard]] const ss::partition& partition() const override { return real_.partition(); }
  [[nodiscard]] int threads() const override { return real_.device().thread_count(); }

  void bare_backward() override {
    for (const ss::unit_id unit : real_.layout().units()) {
      const auto gathered = real_.gather(unit);
      real_.reduce(real_.gradients(unit));
    }
  }

  std::unique_ptr<optimizer> move_out() override {
    return std::unique_ptr<optimizer>(new adapter(std::move(real_)));
  }
  void move_from(optimizer& other) override {
    if constexpr (std::is_same_v<Optimizer, ss::any_optimizer<>>) {
      real_ = std::move(dynamic_cast<adapter&>(other).real_);
    } else {
      throw std::logic_error("only an any_optimizer can be assigned");
    }
  }

 private:
  Optimizer real_;
};

template <class Optimizer>
std::unique_ptr<optimizer> adapt(Optimizer real) {
  return std::unique_ptr<optimizer>(new adapter<Optimizer>(std::move(real)));
}

template <class Stage>
using typed_optimizer = ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, Stage>;

}  // namespace

std::unique_ptr<optimizer> make_optimizer(const setup& how, ss::communicator_ref ranks) {
  const ss::cpu<> device{.threads = how.threads};
  const ss::zero_stage stage{how.stage};
  if (how.type == spelling::any) {
    return adapt(ss::any_optimizer<>(how.layout, how.rule, how.precision, stage, ranks, how.options,
                                     device));
  }
  const auto rule = std::get<ss::adamw>(how.rule);
  if (how.type == spelling::runtime_stage) {
    return adapt(
        typed_optimizer<ss::zero_stage>(how.layout, rule, stage, ranks, how.options, device));
  }
  const auto at = [&]<class Stage>(Stage /*policy*/) {
    return adapt(typed_optimizer<Stage>(how.layout, rule, ranks, how.options, device));
  };
  switch (how.stage) {
    case 0:
      return at(ss::zero<0>{});
    case 1:
      return at(ss::zero<1>{});
    case 2:
      return at(ss::zero<2>{});
    default:
      return at(ss::zero<3>{});
  }
}

}  // namespace test
