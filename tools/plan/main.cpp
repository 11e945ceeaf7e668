// shardstep-plan: will it fit, and what runs here?

#include <algorithm>
#include <exception>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

#include <shardstep/cpu/device.hpp>

#include "question.hpp"
#include "report.hpp"

namespace plan {
namespace {

constexpr int does_not_fit = 1;
constexpr int bad_question = 2;

/// What a program with kernels for every ISA would choose.
ss::isa_id dispatched_isa() {
  using all = ss::detail::isa_list<ss::isa::avx512, ss::isa::avx2, ss::isa::neon, ss::isa::scalar>;
  return ss::detail::choose_isa(all{}, ss::detail::isa_from_environment(), "SHARDSTEP_ISA");
}

answer answer_to(const question& asked) {
  answer found;
  found.isa = ss::name_of(dispatched_isa());
  found.gpus = survey_gpus();
  found.asked = scenario_of(asked, found.gpus);
  found.threads_per_rank = ss::current_thread_limits().threads_per_rank(found.asked.ranks_per_host);
  for (const ss::memory_limit& limit : ss::current_folder_limits("/dev/shm").limits) {
    found.shared_memory = limit.available;
  }
  if (asked.parameters) {
    scenario& run = found.asked;
    if (const std::string notice =
            ss::detail::why_not_download_early(run.model, run.job, run.where);
        !notice.empty()) {
      run.job.options.offload.download_early = false;
      run.notes.push_back(notice);
    }
    found.memory = ss::plan_memory(run.model, run.job);
    found.problem = ss::why_it_does_not_fit(run.model, run.job, run.where);
  }
  return found;
}

int run(const std::vector<std::string_view>& arguments) {
  if (std::ranges::any_of(arguments, [](auto word) { return word == "--help" || word == "-h"; })) {
    std::cout << help_text();
    return 0;
  }
  const question asked = parse_question(arguments);
  const answer found = answer_to(asked);
  (asked.json ? print_json : print_table)(std::cout, found);
  return found.problem ? does_not_fit : 0;
}

}  // namespace
}  // namespace plan

int main(int argc, char** argv) {
  try {
    return plan::run({argv + std::min(argc, 1), argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "shardstep-plan: " << error.what() << '\n';
    return plan::bad_question;
  }
}
