// Does not compile: see expect_errors.cmake.

#include <span>
#include <vector>

#include <shardstep/steps.hpp>

namespace ss = shardstep;

void mistakes(std::span<float> f, std::span<const float> constant, std::span<double> doubles,
              std::span<ss::bf16> half, std::span<ss::moment_block> blocks,
              std::vector<float>& vector) {
  const ss::cpu<> device;
  const ss::step_context first{.step = 1};

  ss::step(device, ss::adamw{}, first, f, constant, f, f);
  ss::step(device, ss::lion{}, first, ss::master_weights{half, f}, half, f);
  ss::step(device, ss::adamw{}, first, half, f, blocks);

  // error: pass a device first
  ss::step(ss::adamw{}, device, first, f, f, f, f);
  // error: pass a rule second
  ss::step(device, 1e-3, first, f, f, f, f);

  // error: pass weights as a writable std::span of float, bf16 or fp16
  ss::step(device, ss::adamw{}, first, constant, f, f, f);
  // error: pass weights as a writable std::span of float, bf16 or fp16
  ss::step(device, ss::adamw{}, first, vector, f, f, f);
  // error: pass weights as a writable std::span of float, bf16 or fp16
  ss::step(device, ss::adamw{}, first, doubles, doubles, doubles, doubles);

  // error: pass the gradient as a std::span of float, bf16 or fp16
  ss::step(device, ss::adamw{}, first, f, doubles, f, f);
  // error: pass the gradient as a std::span of float, bf16 or fp16
  ss::step(device, ss::adamw{}, first, f, f.data(), f, f);

  // error: wrong number of states
  ss::step(device, ss::adamw{}, first, f, f, f);
  // error: wrong number of states
  ss::step(device, ss::lion{}, first, f, f, f, f);
  // error: pass each state as a writable std::span of float or bf16
  ss::step(device, ss::adamw{}, first, f, f, f, constant);
  // error: pass each state as a writable std::span of float or bf16
  ss::step(device, ss::lion{}, first, f, f, std::span<ss::fp16>{});
  // error: pass all states in one storage
  ss::step(device, ss::adamw{}, first, f, f, f, half);
  // error: wrong number of states
  ss::step(device, ss::adamw{}, first, f, f, blocks, blocks);
  // error: moment_block is for Adam
  ss::step(device, ss::lion{}, first, f, f, blocks);

  // error: pass a std::span of float, bf16 or fp16, or a tensor_list
  static_cast<void>(ss::grad_norm(device, vector));

#if defined(__x86_64__)
  using foreign_isa = ss::isa::neon;
#else
  using foreign_isa = ss::isa::avx2;
#endif
  // error: this ISA is not built
  [[maybe_unused]] const ss::cpu<foreign_isa> foreign;
}
