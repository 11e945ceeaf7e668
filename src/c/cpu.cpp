// The CPU as a device of the C API.

#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <variant>

#include "shardstep_c_choices.hpp"
#include "typed_device.hpp"

#if defined(SHARDSTEP_DETAIL_C_MUON)
#include <shardstep/muon/detail/cpu_orthogonalizer.hpp>

extern template class shardstep::detail::orthogonalizer<shardstep::cpu<>>;
#endif

namespace shardstep::detail::c {

using typed_cpu = typed_device<cpu<>, std::variant<SHARDSTEP_DETAIL_C_RULES>,
                               std::variant<SHARDSTEP_DETAIL_C_PRECISIONS>>;

extern "C" {

const shardstep_device* shardstep_cpu() {
  // It is never destroyed, since one rank's thread may call exit() while others are using it.
  alignas(typed_cpu) static std::array<std::byte, sizeof(typed_cpu)> room;
  static const auto* const automatic = new (room.data()) typed_cpu{cpu<>{}};
  return automatic;
}

shardstep_status shardstep_device_create_cpu(int threads, shardstep_device** device) {
  return create(device, [&] {
    check_threads(threads);
    return std::make_unique<typed_cpu>(cpu<>{.threads = threads});
  });
}
}

}  // namespace shardstep::detail::c
