# shellcheck shell=bash
# What the stages share. A stage passes by exiting 0, and reports any part that it had to leave out
# on a line that starts with "skipped: ".

# shellcheck source=scripts/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../scripts/common.sh"

cd "$root" || exit
ci=$root/build/ci
mkdir -p "$ci"
unset SHARDSTEP_ISA

# In every build, warnings are errors and a missing package is never made up for by a download.
strict=(-DCMAKE_COMPILE_WARNING_AS_ERROR=ON -DSHARDSTEP_FETCH_DEPENDENCIES=OFF)
export SHARDSTEP_CMAKE_ARGS="${strict[*]}"

# tracked PATTERN...: matching files that git tracks or would track, one a line.
tracked() { git ls-files --cached --others --exclude-standard -- "$@"; }

# configure_consumer NAME FOLDER [CMAKE_ARGUMENT...]: configures tests/consumers/NAME.
configure_consumer() {
  quietly cmake -S "tests/consumers/$1" -B "$2" -G Ninja "${strict[@]}" "${@:3}"
}

tools=$ci/python-tools
install_python_tools() { require_python_packages "$tools" .ci/requirements.txt; }
