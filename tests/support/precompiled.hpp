#pragma once

// What most tests parse. Each still includes what it uses, since some builds have no such header.

#include <filesystem>
#include <fstream>
#include <future>
#include <random>
#include <set>
#include <sstream>

#include <shardstep/deepspeed.hpp>
#include <shardstep/io.hpp>

#include "support/catch.hpp"
