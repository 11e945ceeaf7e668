#pragma once

#include <cstddef>
#include <string>

#include <shardstep/zero/layout.hpp>

namespace bench {

/// GPT-2's 148 tensors, of 124,439,808 parameters in all at the default width.
inline shardstep::layout gpt2_layout(std::size_t width = 768) {
  shardstep::layout layout;
  const auto add = [&](const std::string& name, std::size_t weights, std::size_t biases) {
    layout.add_unit(name, {{.name = name + ".weight", .shape = {weights}},
                           {.name = name + ".bias", .shape = {biases}}});
  };
  layout.add_unit("embeddings", {{.name = "wte", .shape = {50257, width}},
                                 {.name = "wpe", .shape = {1024, width}}});
  for (int block = 0; block < 12; ++block) {
    const std::string name = "h." + std::to_string(block);
    add(name + ".ln_1", width, width);
    add(name + ".attn.c_attn", width * 3 * width, 3 * width);
    add(name + ".attn.c_proj", width * width, width);
    add(name + ".ln_2", width, width);
    add(name + ".mlp.c_fc", width * 4 * width, 4 * width);
    add(name + ".mlp.c_proj", 4 * width * width, width);
  }
  add("ln_f", width, width);
  return layout;
}

}  // namespace bench
