// A GPU as a device of the C API.

#include <memory>
#include <variant>

#include <shardstep/cuda.cuh>

#include "../typed_device.hpp"
#include "shardstep_c_choices.hpp"

#if defined(SHARDSTEP_DETAIL_C_MUON)
#include <shardstep/muon/detail/cuda_orthogonalizer.cuh>
#endif

namespace shardstep::detail::c {

using typed_gpu = typed_device<cuda, std::variant<SHARDSTEP_DETAIL_C_RULES>,
                               std::variant<SHARDSTEP_DETAIL_C_PRECISIONS>>;

extern "C" shardstep_status shardstep_device_create_cuda(cudaStream_t stream,
                                                         shardstep_device** device) {
  return create(device, [&] { return std::make_unique<typed_gpu>(cuda{stream}); });
}

}  // namespace shardstep::detail::c
