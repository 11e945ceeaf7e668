// Files of weights that have only some of a model: listing, loading and exporting them.

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include <shardstep/detail/file/locked_file.hpp>
#include <shardstep/io.hpp>

#include "io/alone.hpp"
#include "offload/faulty_disk.hpp"
#include "support/standard_error.hpp"

namespace test {
namespace {

bool is_trained(const ss::tensor_spec& tensor) { return !tensor.frozen; }

std::string listing_of(const std::string& path) {
  std::string text;
  for (const ss::listed_tensor& tensor : ss::list_tensors(path)) {
    text += tensor.name + tensor.shape.text() + tensor.dtype + " ";
  }
  return text;
}

TEST_CASE("a file, an index, a folder and a checkpoint list their tensors in natural order") {
  const alone one(job_with({{"h.10.w", {2, 3}},
                            {"h.9.w", {4}},
                            {"h.9.b", {}},
                            {"h.1.w", {0}},
                            {.name = "f", .shape = {2}, .frozen = true, .keep_fp32 = true}}));
  ss::export_weights<ss::bf16>(*one, one.at("one/model.safetensors"));
  ss::export_weights<ss::bf16>(*one, one.at("many/model.safetensors"), {.max_file_bytes = 12});
  for (const char* path :
       {"one", "one/model.safetensors", "many", "many/model.safetensors.index.json"}) {
    CHECK(listing_of(one.at(path)) ==
          "f[2]F32 h.1.w[0]BF16 h.9.b[]BF16 h.9.w[4]BF16 h.10.w[2, 3]BF16 ");
  }
  CHECK(listing_of(save(*one, one.at("run"))) == "f[2] h.1.w[0] h.9.b[] h.9.w[4] h.10.w[2, 3] ");
  CHECK_THAT(refusal([&] { listing_of(one.folder); }), contains("has no model.safetensors"));
  CHECK_THAT(refusal<ss::damaged_file_error>([&] { listing_of(one.at("absent")); }),
             contains("No such file"));
}

TEST_CASE("only the tensors that are said to be new may be missing") {
  const alone base(job_with({{"q.weight", {4, 4}}, {"k.weight", {4, 4}}}));
  const std::string file = base.at("base");
  export_weights(*base, file);
  const auto adapted = [](const char* name) {
    return job_with({{"lora", {4}},
                     {.name = "k.weight", .shape = {4, 4}, .frozen = true},
                     {.name = name, .shape = {4, 4}, .frozen = true}});
  };

  const alone right(adapted("q.weight"));
  const std::vector<float> lora = right.self.snapshot().weights[0];
  CHECK(ss::load_weights(*right, file, {.may_be_missing = is_trained}).missing == names{"lora"});
  const tensors stored = base.self.snapshot().weights;
  CHECK(right.self.snapshot().weights == tensors{lora, stored[1], stored[0]});

  const alone wrong(adapted("q.wieght"));
  const std::string error = refusal([&] {
    ss::load_weights(*wrong, file, {.allow_missing = true, .may_be_missing = is_trained});
  });
  CHECK_THAT(error, contains("'q.wieght' is only here") && contains("'q.weight' is only there") &&
                        !contains("'lora'"));
  CHECK_THAT(
      refusal([&] { load_weights(*right, file, [](const auto& name) { return "m." + name; }); }),
      contains("was sought as 'm.lora'"));
  CHECK_THAT(standard_error_of([&] { load_weights(*wrong, file, {}, true); }),
             contains("lacks the frozen 'q.wieght'"));
}

TEST_CASE("a table that has gained rows gets the file's, and keeps the rest") {
  const alone base(job_with({{"other", {5}}, {"table", {30, 20}}}));
  export_weights(*base, base.at("base"));
  const std::string path = GENERATE(false, true) ? base.at("base") : save(*base, base.at("run"));
  const job grown = job_with({{"table", {50, 20}}, {"other", {5}}}, 3);
  const auto is_table = [](const ss::tensor_spec& tensor) { return tensor.name == "table"; };
  std::vector<float> expected(1000);
  fill_initial(ss::tensor_id{0}, 0, expected);
  std::ranges::copy(base.self.snapshot().weights[1], expected.begin());
  CHECK(train(grown, [&](trainer& self) {
          ss::load_weights(*self.held, path, {.may_gain_rows = is_table});
          return self.snapshot();
        }).weights[0] == expected);

  alone one(grown);
  CHECK_THAT(refusal([&] { ss::load_weights(*one, path); }), contains("may_gain_rows"));
  one.self.held = make_optimizer(grown.how, one.rank);
  CHECK_THAT(refusal([&] { ss::load_weights(*one, path, {.may_gain_rows = is_table}); }),
             contains("call initialize first"));
}

TEST_CASE("an export has only the chosen tensors, and every rank must choose alike") {
  const scratch_folder folder;
  const std::string file = folder.path() + "/adapter";
  const outcome trained = train(job_at(3, 3), [&](trainer& self) {
    outcome seen = self.finish();
    ss::export_weights(*self.held, file, {.include = [](const ss::tensor_spec& tensor) {
      return tensor.name.size() == 1;
    }});
    return seen;
  });
  const alone one(job_with({{"w", {30, 30}}, {"b", {30}}}));
  CHECK(load_weights(*one, file).unused.empty());
  CHECK(one.self.snapshot().weights == tensors{trained.weights[1], trained.weights[2]});

  CHECK_THAT(refusal([&] {
               ss::export_weights(*one, file, {.include = [](const auto&) { return false; }});
             }),
             contains("chooses none"));
  CHECK_THAT(on_ranks(2,
                      [&](ss::communicator_ref ranks) {
                        const trainer self(job_at(3, 2), ranks);
                        const auto differing = [&](const ss::tensor_spec& tensor) {
                          return tensor.frozen == (ranks.rank() == 0);
                        };
                        return error_of(
                            [&] { ss::export_weights(*self.held, file, {.include = differing}); });
                      })[1],
             contains("with different paths or options"));
}

TEST_CASE("a split export takes the place of an older one, and of nothing else") {
  alone one(job_at(3, 1));
  write_file(one.at("other-00001-of-00009.safetensors"), "someone else's");
  const auto files_after = [&](std::size_t limit) {
    one.self.iterate();
    ss::export_weights(*one, one.at("model.safetensors"), {.max_file_bytes = limit});
    const alone reader(job_at(3, 1));
    load_weights(*reader, one.folder);
    CHECK(reader.self.snapshot().weights == one.self.snapshot().weights);
    names files = tree_of(one.folder);
    CHECK(std::erase(files, "other-00001-of-00009.safetensors") == 1);
    one.self.go_to(0);
    return files;
  };
  // The tensors have 5400, 3600, 120, 2400, 0, 4 and 5116 bytes.
  const names two{"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                  "model.safetensors.index.json"};
  CHECK(files_after(0) == names{"model.safetensors"});
  CHECK(files_after(5000).size() == 5);
  CHECK(files_after(9120) == two);
  CHECK(files_after(9120) == two);
  const std::string index = contents_of(one.at(two[2]));
  CHECK_THAT(index, contains(R"("total_size": 16640)") &&
                        contains(R"("b": "model-00001-of-00002.safetensors")"));
  {
    const faulty_disk disk({.space = 10'000});
    CHECK_THAT(refusal<ss::io_error>([&] { files_after(9000); }), contains("model-00002-of-00002"));
    CHECK(tree_of(one.folder).size() == 4);
    CHECK(contents_of(one.at(two[2])) == index);
  }
  {
    const ss::detail::locked_file other_job(one.at("model.safetensors.shardstep-partial"));
    CHECK_THAT(refusal([&] { files_after(9000); }), contains("another job is writing"));
  }
  CHECK(files_after(1 << 20) == names{"model.safetensors"});
}

}  // namespace
}  // namespace test
