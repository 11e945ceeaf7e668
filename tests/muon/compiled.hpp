#pragma once

// <shardstep/muon.hpp> for tests, with the CPU's products compiled once, and optimised.

#include <shardstep/muon.hpp>

extern template class shardstep::detail::orthogonalizer<shardstep::cpu<>>;
