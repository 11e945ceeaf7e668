# shellcheck shell=bash
# What the run scripts share. Source it; it leaves the working directory alone. Progress goes to
# standard error, so that standard output belongs to the program that a script ends with.
#
#   require_packages libbenchmark-dev
#   build_in "$root/build" -DSHARDSTEP_BUILD_BENCHMARKS=ON -- step_benchmark

set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)

# shellcheck disable=SC2034 # for the scripts that source this one
mpi_packages=(libopenmpi-dev openmpi-bin)

say() { printf '%s\n' "$*" >&2; }

die() {
  say "error: $*"
  exit 1
}

# quietly COMMAND...: shows the command's output only if it fails.
quietly() {
  local output status=0
  output=$("$@" 2>&1 </dev/null) || status=$?
  if ((status != 0)); then
    say "$output"
    say "failed with status $status: $*"
  fi
  return "$status"
}

# apt_get ARGUMENT...: as root, with no questions. Scripts take turns, since an update does not wait
# for its lock.
apt_get() {
  local elevate=()
  ((EUID == 0)) || elevate=(sudo -n)
  flock --close /var/lib/apt "${elevate[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get -y -o DPkg::Lock::Timeout=120 "$@"
}

# require_packages PACKAGE...: installs those of these Debian packages, and of the ones that every
# build needs, that are missing. Other systems are left to CMake, which finds or downloads them.
require_packages() {
  if [[ -n ${SHARDSTEP_NO_APT:-} ]] || ! command -v dpkg-query >/dev/null; then
    return
  fi
  local package missing=()
  local wanted=(libxsimd-dev liburing-dev nlohmann-json3-dev libxxhash-dev libeigen3-dev "$@")
  command -v "${CXX:-c++}" >/dev/null || wanted+=(g++)
  command -v cmake >/dev/null || wanted+=(cmake)
  command -v ninja >/dev/null || command -v make >/dev/null || wanted+=(ninja-build)
  for package in "${wanted[@]}"; do
    if [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) != *'ok installed'* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)) && ! sudo -n true 2>/dev/null; then
    say "Packages are missing. Run this line, or set SHARDSTEP_NO_APT=1 to leave them to CMake:"
    say "  sudo apt-get update && sudo apt-get install ${missing[*]}"
    exit 1
  fi
  say "Installing ${missing[*]}"
  # One unreachable source fails the update, yet the others may have all that we need.
  quietly apt_get update || true
  quietly apt_get install --no-install-recommends "${missing[@]}"
}

# require_python_packages FOLDER PINS: makes FOLDER a virtual environment with the packages in the
# file PINS, unless it is that already.
require_python_packages() {
  require_packages python3-venv
  if ! cmp --silent "$2" "$1/requirements.txt"; then
    say "Installing the packages of $2 in $1"
    quietly python3 -m venv --clear "$1"
    quietly "$1/bin/pip" install --requirement "$2"
    cp "$2" "$1/requirements.txt"
  fi
}

# configure_in FOLDER CMAKE_ARGUMENT...: a new folder starts with tests, examples and benchmarks
# off. Each script turns on its own part and leaves the rest, so that they can share one folder.
configure_in() {
  local folder=$1 first_time=() extra=()
  shift
  if [[ ! -f $folder/CMakeCache.txt ]]; then
    first_time=(-DSHARDSTEP_BUILD_{TESTS,EXAMPLES,BENCHMARKS}'=OFF')
    if [[ -z ${CMAKE_GENERATOR:-} ]] && command -v ninja >/dev/null; then
      first_time+=(-G Ninja)
    fi
  fi
  read -ra extra <<<"${SHARDSTEP_CMAKE_ARGS:-}"
  quietly cmake -S "$root" -B "$folder" "${first_time[@]}" "$@" "${extra[@]}"
}

job_count() { echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$(env -u OMP_NUM_THREADS nproc)}"; }

# build_targets FOLDER [TARGET...]: builds these targets, or all.
build_targets() {
  local folder=$1
  shift
  quietly cmake --build "$folder" --parallel "$(job_count)" --target "${@:-all}"
}

# build_in FOLDER [CMAKE_ARGUMENT...] [-- TARGET...]: configures, then builds.
build_in() {
  local folder=$1 arguments=()
  shift
  while (($# > 0)) && [[ $1 != -- ]]; do
    arguments+=("$1")
    shift
  done
  say "Building in $folder"
  configure_in "$folder" "${arguments[@]}"
  build_targets "$folder" "${@:2}"
}

# The fastest ISA of this CPU, by the kernel's account and not the library's.
best_isa() {
  local flag
  for flag in avx512f:avx512 avx2:avx2 asimd:neon; do
    if grep -qw "${flag%:*}" /proc/cpuinfo; then
      echo "${flag#*:}"
      return
    fi
  done
  echo scalar
}

# run_ctest FOLDER CTEST_ARGUMENT...: runs the tests, lists what they skipped, and ends with
# CTest's summary.
run_ctest() {
  local folder=$1 status=0 summary='/^[0-9]*% tests passed/,$'
  shift
  # The MPI tests mostly wait for a rank that stalls, so more tests run at once than there are cores.
  ctest --test-dir "$folder" --output-on-failure --no-tests=error --parallel $(($(job_count) + 3)) "$@" |
    tee "$folder/ctest.log" | sed -u "${summary}d" || status=$?
  if grep -q '% tests passed' "$folder/ctest.log"; then
    awk -f "$root/scripts/skips.awk" "$folder/Testing/Temporary/LastTest.log"
    sed -n "${summary}p" "$folder/ctest.log"
  fi
  return "$status"
}
