#pragma once

// Every kind of optimizer behind one interface on floats, so that only one file instantiates them.
// Each member forwards to the one of the same name.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <shardstep/shardstep.hpp>

namespace test {

namespace ss = shardstep;

/// The type that an optimizer has. All but `any` are AdamW in mixed bf16.
enum class spelling : std::uint8_t { any, runtime_stage, static_stage };

/// The arguments of an optimizer's constructor.
struct setup {
  ss::layout layout{};
  ss::any_rule rule{};
  ss::precision_id precision = ss::precision_id::fp32;
  int stage = 0;
  /// The tests' units are tiny, and most tests are about sharding them.
  ss::zero_options options{.buckets = {.largest_resident_unit = 0}};
  int threads = 1;
  spelling type = spelling::any;
};

/// A unit's weights or gradients.
class unit_handle {
 public:
  virtual ~unit_handle() = default;

  [[nodiscard]] virtual ss::unit_id unit() const = 0;
  [[nodiscard]] virtual const void* address(ss::tensor_id tensor) const = 0;
  [[nodiscard]] virtual std::vector<float> values(ss::tensor_id tensor) const = 0;
  /// Adds to a gradient, as a backward pass does.
  virtual void add(ss::tensor_id tensor, std::span<const float> values) = 0;
  virtual void release() = 0;
};
using handle = std::unique_ptr<unit_handle>;

using filler = std::function<void(ss::tensor_id, std::size_t, std::span<float>)>;

/// A `zero_optimizer` that stands for any other.
class savable {
 public:
  virtual ~savable() = default;

  virtual ss::detail::engine& engine() = 0;
  friend ss::detail::engine& engine_of(savable& self) { return self.engine(); }
};

class optimizer : public savable {
 public:
  virtual void initialize(const filler& fill) = 0;
  virtual handle gather(ss::unit_id unit) = 0;
  virtual handle gradients(ss::unit_id unit) = 0;
  virtual void reduce(const handle& gradients) = 0;
  virtual ss::step_report step(ss::step_options options) = 0;
  virtual void discard_gradients() = 0;
  virtual void read(ss::tensor_id tensor, std::size_t first, std::span<float> values) = 0;
  virtual void write(ss::tensor_id tensor, std::size_t first, std::span<const float> values) = 0;
  virtual void read_state(std::size_t state, ss::tensor_id tensor, std::size_t first,
                          std::span<float> values) = 0;
  virtual void write_state(std::size_t state, ss::tensor_id tensor, std::size_t first,
                           std::span<const float> values) = 0;
  virtual void set_step_count(std::int64_t steps) = 0;
  virtual void set_steps_of(ss::tensor_id tensor, std::int64_t steps) = 0;
  [[nodiscard]] virtual std::int64_t steps_of(ss::tensor_id tensor) const = 0;
  virtual void set_lr(double lr) = 0;
  [[nodiscard]] virtual double lr() const = 0;
  [[nodiscard]] virtual double loss_scale() const = 0;
  [[nodiscard]] virtual std::int64_t step_count() const = 0;
  [[nodiscard]] virtual ss::memory_plan memory() const = 0;
  [[nodiscard]] virtual std::string file_io() const = 0;
  [[nodiscard]] virtual std::string exchange() const = 0;
  [[nodiscard]] virtual ss::traffic_counters traffic() const = 0;
  [[nodiscard]] virtual const ss::partition& partition() const = 0;
  [[nodiscard]] virtual int threads() const = 0;

  /// One micro-batch of zero gradients, with no allocation of the test's own.
  virtual void bare_backward() = 0;

  /// Move-constructs another optimizer from this one, or move-assigns one `any_optimizer`.
  virtual std::unique_ptr<optimizer> move_out() = 0;
  virtual void move_from(optimizer& other) = 0;
};

std::unique_ptr<optimizer> make_optimizer(const setup& how, ss::communicator_ref ranks);

}  // namespace test
