// Does not compile: see expect_errors.cmake.

#include <span>

#include <shardstep/steps.hpp>

namespace ss = shardstep;

void mistakes(std::span<float> f, std::span<double> doubles, std::span<ss::bf16> half) {
  ss::tensor_list<ss::adamw> list;
  list.add(f, f, f, f);
  ss::step(ss::cpu<>{}, ss::adamw{}, {.step = 1}, list);

  // error: wrong number of states
  list.add(f, f, f);
  // error: pass each state as a writable std::span of float or bf16
  list.add(f, f, f, doubles);
  // error: pass all states in one storage, and to a list in its precision
  list.add(f, f, half, half);
  // error: pass
  list.add(ss::master_weights{half, f}, half, f, f);
  // error: pass
  ss::step(ss::cpu<>{}, ss::lion{}, {.step = 1}, list);
  // error: lamb needs the norms of whole tensors
  ss::step(ss::cpu<>{}, ss::lamb{}, {.step = 1}, ss::tensor_list<ss::lamb>{}, ss::part{});
}
