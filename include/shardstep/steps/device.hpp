#pragma once

// The interface between steps and the devices that run them.

namespace shardstep {
namespace detail {

/// How a device runs kernels. Each device specialises it; arguments arrive already checked.
template <class Device>
struct backend;

}  // namespace detail

/// Where a step runs, such as `cpu<>`.
template <class Device>
concept compute_device = requires { typename detail::backend<Device>::device_type; };

}  // namespace shardstep
