#pragma once

// Conversion of whole spans between float, bf16 and fp16.

#include <array>

#include <shardstep/core/element.hpp>
#include <shardstep/steps/buffer_checks.hpp>
#include <shardstep/steps/device.hpp>

namespace shardstep {

/// Copies `from` to `to`, widening exactly or rounding to nearest, ties to even.
template <compute_device Device, detail::readable_span From, detail::writable_span To>
void convert(const Device& device, From from, To to) {
  detail::check_buffers(std::array{detail::named_buffer::of("the source", from),
                                   detail::named_buffer::of("the destination", to)});
  detail::backend<Device>::convert(device, detail::as_stored(from).data(),
                                   detail::as_stored(to).data(), to.size());
}

}  // namespace shardstep
