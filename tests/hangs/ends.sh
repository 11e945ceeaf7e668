# shellcheck shell=bash
# How the scripts of this folder check a job.

# shellcheck source=scripts/common.sh
source "$(dirname -- "$0")/../../scripts/common.sh"

# ends well|badly PATTERN COMMAND...
ends() {
  local output status=0 outcome=well
  output=$(timeout 120 "${@:3}" 2>&1 </dev/null) || status=$?
  ((status == 0)) || outcome=badly
  ((status != 124)) || outcome=never
  [[ $outcome == "$1" && $output =~ $2 ]] ||
    die "expected ${*:3} to end $1 with /$2/, but it ended $outcome with: $output"
  echo "${*: -2}: ended $1"
}
