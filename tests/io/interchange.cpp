// interchange SOURCE FOLDER [NAME EXTENTS]...: three ranks load these tensors from SOURCE and
// export them to FOLDER in each type. Then they take an AdamW step on gradients of 1, and save
// there. A second checkpoint is from one more step in compact, and a third is that one in fp32.

#include <cstddef>
#include <exception>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "io/calls.hpp"
#include "zero/trainer.hpp"

namespace ss = shardstep;

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  test::job run = test::job_at(3, 3);
  run.how.rule = ss::adamw{.lr = 0.0, .beta1 = 0.5, .beta2 = 0.75};
  run.gradient = [](const test::site& /*at*/) { return 1.0F; };
  run.how.layout = {};
  for (std::size_t i = 3; i < words.size(); i += 2) {
    std::istringstream text(words.at(i + 1));
    std::vector<std::size_t> extents;
    for (std::size_t extent = 0; text >> extent;) {
      extents.push_back(extent);
    }
    run.how.layout.add_unit(words[i], {{.name = words[i], .shape = extents}});
  }
  const std::string& folder = words.at(2);
  test::train(run, [&](test::trainer& self) {
    test::load_weights(*self.held, words[1]);
    test::export_weights(*self.held, folder + "/float32.safetensors");
    test::export_weights(*self.held, folder + "/bfloat16.safetensors",
                         ss::precision_id::mixed_bf16);
    test::export_weights(*self.held, folder + "/float16.safetensors", ss::precision_id::mixed_fp16);
    self.iterate();
    test::save(*self.held, folder);
    return test::outcome{};
  });
  run.gradient = nullptr;
  for (const ss::precision_id precision : {ss::precision_id::compact, ss::precision_id::fp32}) {
    run.how.precision = precision;
    const std::string latest = test::latest_in(folder);
    test::train(run, [&](test::trainer& self) {
      test::load(*self.held, latest);
      if (precision == ss::precision_id::compact) {
        self.iterate();
      }
      test::save(*self.held, folder);
      return test::outcome{};
    });
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
