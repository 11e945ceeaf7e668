#pragma once

// What the opaque handles are. Only `typed_device` knows a device's type, and only
// `ranks_over` a communicator's, so MPI and CUDA are libraries that the rest knows nothing of.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <shardstep/io/checkpoints.hpp>
#include <shardstep/io/weights.hpp>
#include <shardstep/zero/detail/engine/engine.hpp>

#include "structs.hpp"

namespace shardstep::detail::c {

/// A step's arguments, apart from its rule.
struct step_call {
  step_context context;
  precision_id precision;
  shardstep_arrays arrays;
};

struct engine_call {
  layout model;
  std::vector<builtin_rule> groups;
  precision_id precision;
  zero_stage stage;
  zero_options options;
};

/// An engine, and the one thing that it cannot do without the types of its rules and device.
struct device_engine {
  std::unique_ptr<engine> core;
  void (*set_rule)(rule_ops& held, const builtin_rule& rule);
};

/// What the C structs that an optimizer has handed out point to.
struct kept_results {
  step_report report;
  std::vector<shardstep_norms> norms;
  shardstep_report shown_report;

  std::string saved_path;

  loaded_checkpoint checkpoint;
  std::vector<shardstep_entry> metadata;
  std::vector<const char*> warnings;
  shardstep_checkpoint shown_checkpoint;

  loaded_weights weights;
  std::vector<const char*> missing;
  std::vector<const char*> unused;
  shardstep_loaded_weights shown_weights;
};

}  // namespace shardstep::detail::c

struct shardstep_muon_scratch {
  virtual ~shardstep_muon_scratch() = default;

  virtual void step(const shardstep::muon& rule, const shardstep::detail::c::step_call& call,
                    const shardstep::tensor_spec& tensor) = 0;
};

struct shardstep_device {
  using step_call = shardstep::detail::c::step_call;
  using format = shardstep::detail::format;

  virtual ~shardstep_device() = default;

  virtual void step(const shardstep::builtin_rule& rule, const step_call& call) const = 0;
  virtual void step_rows(const shardstep::detail::c::any_kind& rule, const step_call& call,
                         std::span<const std::int64_t> rows, std::size_t width) const = 0;
  [[nodiscard]] virtual double grad_norm(format type, const void* gradient,
                                         std::size_t size) const = 0;
  virtual void convert(format from_type, const void* from, format to_type, void* to,
                       std::size_t size) const = 0;
  [[nodiscard]] virtual std::unique_ptr<shardstep_muon_scratch> make_muon_scratch(
      const std::vector<shardstep::tensor_shape>& shapes) const = 0;
  [[nodiscard]] virtual shardstep::detail::c::device_engine make_engine(
      shardstep::detail::c::engine_call call, shardstep::communicator_ref ranks) const = 0;
};

struct shardstep_layout {
  shardstep::layout model;
};

/// Optimizers have a copy, so handles may be destroyed in any order.
struct shardstep_ranks {
  std::shared_ptr<void> owner;
  shardstep::communicator_ref ref;
  void (*abort)(void* owned, const char* reason);
};

struct shardstep_optimizer {
  shardstep_ranks ranks;
  shardstep::detail::c::device_engine typed;
  bool has_caller_buffers;
  /// What C++ would hold in handles, by unit. C has no destructors to release those.
  std::vector<shardstep::detail::lease_ptr> gathered;
  std::vector<shardstep::detail::lease_ptr> open;
  shardstep::detail::c::kept_results kept{};
};

namespace shardstep::detail::c {

inline engine& engine_in(const shardstep_optimizer* optimizer) {
  return *non_null("the optimizer", optimizer)->typed.core;
}

template <communicator Communicator>
std::unique_ptr<shardstep_ranks> ranks_over(const std::shared_ptr<Communicator>& owned) {
  return std::make_unique<shardstep_ranks>(shardstep_ranks{
      owned, *owned,
      [](void* self, const char* reason) { static_cast<Communicator*>(self)->abort(reason); }});
}

/// `Options` are those of a communicator.
template <class Options>
Options with_timeout(double seconds) {
  return seconds == 0.0 ? Options{} : Options{.timeout = std::chrono::duration<double>{seconds}};
}

/// The body of each `create`. It looks at `result` first, so that a collective is not made in vain.
template <class Handle, class Make>
shardstep_status create(Handle** result, Make make) noexcept {
  return guarded([&] {
    non_null("the place for the new handle", result);
    *result = make().release();
  });
}

}  // namespace shardstep::detail::c
