#pragma once

// Optimizers on the cuda device behind one interface: AdamW in mixed fp16 and compact, and Lion in
// fp32, split and pure bf16.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include <cuda_runtime_api.h>

#include "zero/optimizer.hpp"

namespace test::gpu {

/// A unit's weights or gradients. Its members queue kernels on the caller's stream.
class unit {
 public:
  virtual ~unit() = default;

  virtual void widen(ss::tensor_id tensor, float* to) const = 0;
  /// Adds `scale * values[i]` to each element i in `range`.
  virtual void add(ss::tensor_id tensor, ss::index_range range, const float* values,
                   float scale) = 0;
};
using handle = std::unique_ptr<unit>;

class optimizer : public savable {
 public:
  virtual void initialize(const filler& fill) = 0;
  virtual handle gather(ss::unit_id id) = 0;
  virtual handle gradients(ss::unit_id id) = 0;
  virtual void reduce(handle gradients) = 0;
  virtual ss::step_report step(ss::step_options options) = 0;
  virtual void discard_gradients() = 0;
  virtual void read(ss::tensor_id tensor, std::span<float> values) = 0;
  virtual void write(ss::tensor_id tensor, std::span<const float> values) = 0;
  virtual void read_state(std::size_t state, ss::tensor_id tensor, std::span<float> values) = 0;
  virtual void set_lr(double lr) = 0;
  [[nodiscard]] virtual double loss_scale() const = 0;
  [[nodiscard]] virtual std::int64_t step_count() const = 0;
  [[nodiscard]] virtual ss::memory_plan memory() const = 0;
};

std::unique_ptr<optimizer> make_optimizer(const setup& how, ss::communicator_ref ranks,
                                          cudaStream_t queue);

}  // namespace test::gpu
