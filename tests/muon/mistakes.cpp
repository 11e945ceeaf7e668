// Each call is a mistake, and must give the one error that the line above it starts.

#include <span>
#include <vector>

#include <shardstep/muon.hpp>

namespace ss = shardstep;

void mistakes(std::span<float> f, std::vector<float>& vector, std::span<ss::moment_block> blocks,
              ss::muon_scratch<ss::cpu<>>& scratch, const ss::tensor_shape& shape) {
  const ss::cpu<> device;
  // error: muon needs <shardstep/muon.hpp>, a muon_scratch and a shape
  ss::step(device, ss::muon{}, {.step = 1}, f, f, f);
  // error: pass weights as a writable std::span
  ss::step(device, ss::muon{}, {.step = 1}, vector, f, f, scratch, {2, 3});
  // error: moment_block is for Adam
  ss::step(device, ss::muon{}, {.step = 1}, f, f, blocks, scratch, shape);
}
