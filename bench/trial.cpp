#include "trial.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <random>
#include <span>
#include <stdexcept>
#include <utility>
#include <variant>
#include <vector>

#include <shardstep/steps.hpp>
#include <shardstep/training/clipping.hpp>

#include "floor.hpp"
#include "tensor.hpp"

namespace bench {
namespace {

/// Builds the contenders of a scenario. Each one shares ownership of the memory that it runs on.
template <class Rule, class Precision>
class contenders {
  using tensor_type = tensor<Rule, Precision>;
  using model = std::shared_ptr<std::vector<tensor_type>>;

 public:
  explicit contenders(const scenario& what) : what_(what), device_{what.threads, what.isa} {}

  void fill(trial& result) const {
    const model flat = allocate(1, what_.size);
    const contender whole_tensor = one_tensor(flat, what_.size);
    result.subject = whole_tensor;
    result.references = {whole_tensor};
    switch (what_.against) {
      case comparison::floor:
        whole_tensor.run();  // Otherwise the loops would race on states that are all zero.
        result.references =
            fastest_floors(flat->front().raw(), what_.size, what_.threads, what_.whole_step);
        break;
      case comparison::slices:
        result.subject = small_tensors(flat);
        break;
      case comparison::separate:
      case comparison::paged:
      case comparison::shuffled:
        result.subject = small_tensors(allocate(what_.size / small_tensor_size, small_tensor_size));
        break;
      case comparison::tenfold:
        result.references = {one_tensor(flat, what_.size / 10)};
        break;
      case comparison::denormals:
        result.subject = with_denormals(allocate(1, what_.size));
        break;
    }
  }

 private:
  [[nodiscard]] model allocate(std::size_t count, std::size_t size) const {
    auto* const memory = what_.against == comparison::paged ? std::pmr::new_delete_resource()
                                                            : ss::default_memory(device_);
    auto tensors = tensor_type::make(device_, count, size, memory);
    if (what_.against == comparison::shuffled) {
      std::ranges::shuffle(tensors, std::mt19937{});
    }
    return std::make_shared<std::vector<tensor_type>>(std::move(tensors));
  }

  template <class Gradients>
  [[nodiscard]] ss::step_context context_for(const Gradients& gradients) const {
    constexpr std::int64_t step = 1000;
    if (!what_.whole_step) {
      return {.step = step};
    }
    return {.step = step, .grad_scale = ss::clip_factor(ss::grad_norm(device_, gradients), 1.0)};
  }

  [[nodiscard]] contender one_tensor(const model& owner, std::size_t size) const {
    return {"one tensor", size, [*this, owner, size] {
              owner->front().with_spans(0, size, [&](auto weights, auto gradient, auto... states) {
                ss::step(device_, Rule{}, context_for(gradient), weights, gradient, states...);
              });
            }};
  }

  [[nodiscard]] contender small_tensors(const model& owner) const {
    const auto list = std::make_shared<ss::tensor_list<Rule, Precision>>();
    for (tensor_type& each : *owner) {
      for (std::size_t first = 0; first < each.weights.size(); first += small_tensor_size) {
        each.with_spans(first, small_tensor_size, [&](auto... spans) { list->add(spans...); });
      }
    }
    return {"list", what_.size,
            [*this, owner, list] { ss::step(device_, Rule{}, context_for(*list), *list); }};
  }

  /// A step turns subnormal moments into zero, so they are put back before each one.
  [[nodiscard]] contender with_denormals(const model& owner) const {
    std::ranges::fill(owner->front().gradient.span(), typename Precision::gradient(0.0F));
    contender result = one_tensor(owner, what_.size);
    result.prepare = [owner] {
      for (ss::buffer<float>& state : owner->front().states) {
        std::ranges::fill(state.span(), 1e-40F);
      }
    };
    return result;
  }

  scenario what_;
  ss::cpu<> device_;
};

}  // namespace

trial::trial(const scenario& what) {
  const auto fill = [&]<class Rule>(const Rule& /*rule*/) {
    switch (what.precision) {
      case ss::precision_id::fp32:
        return contenders<Rule, ss::precision::fp32>(what).fill(*this);
      case ss::precision_id::mixed_bf16:
        return contenders<Rule, ss::precision::mixed_bf16>(what).fill(*this);
      case ss::precision_id::mixed_fp16:
        return contenders<Rule, ss::precision::mixed_fp16>(what).fill(*this);
      default:
        throw std::invalid_argument("the floor has loops for the 16-byte precisions only");
    }
  };
  std::visit(fill, what.rule);
}

double trial::run_round() {
  // With two references, the subject runs right beside each.
  references.front().sample();
  const double seconds = subject.sample();
  for (contender& reference : std::span{references}.subspan(1)) {
    reference.sample();
  }
  return seconds;
}

const contender& trial::best_reference() const {
  return *std::ranges::max_element(references, {}, [&](const contender& reference) {
    return subject.time_relative_to(reference);
  });
}

}  // namespace bench
