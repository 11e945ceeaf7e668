// A profiler sees the optimizer's ranges. This file is one, injected as NVTX allows. Stand-in only.

#include <string>

#include "cuda/on_stand_in.hpp"
#include "cuda/trainer.hpp"
#include "io/calls.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

#if __has_include(<nvtx3/nvToolsExt.h>)

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

namespace {

/// The ranges of this thread, if it is recording, as in "(name(inner))".
thread_local std::string* recorded = nullptr;

int push(const char* name) {
  if (recorded != nullptr) {
    *recorded += std::string("(") + name;
  }
  return 0;
}

int pop() {
  if (recorded != nullptr) {
    *recorded += ")";
  }
  return 0;
}

int inject(NvtxGetExportTableFunc_t table_of) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(table_of(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable functions = nullptr;
  unsigned count = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, &count);
  *functions[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push);
  *functions[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}

}  // namespace

extern "C" {
// NOLINTNEXTLINE(readability-identifier-naming,misc-use-internal-linkage): NVTX looks for this name
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = inject;
}

namespace test::gpu {
namespace {

TEST_CASE("gather, reduce, norm, update and save are ranges, which an error closes too") {
  const scratch_folder folder;
  on_gpu([&] {
    const stream queue;
    ss::single_rank alone;
    const auto held = make_optimizer(job_at(3, 1).how, alone, queue);
    std::string ranges;
    recorded = &ranges;
    CHECK_THAT(error_of([&] { held->gather(ss::unit_id{0}); }), contains("initialize"));
    held->initialize(fill_initial);
    held->reduce(held->gradients(ss::unit_id{0}));
    held->step({});
    save(*held, folder.path());
    recorded = nullptr;
    CHECK(ranges ==
          "(shardstep gather)(shardstep reduce)(shardstep norm)(shardstep update)(shardstep save)");
  });
}

}  // namespace
}  // namespace test::gpu

#else

TEST_CASE("the profiler's ranges") { WARN("skipped: NVTX's ranges, for want of its headers"); }

#endif
