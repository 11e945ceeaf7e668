#!/usr/bin/env bash
# libtorch_example.sh BEFORE AFTER: the two programs of examples/libtorch_zero differ in few lines,
# and train alike.

# shellcheck source=scripts/common.sh
source "$(dirname -- "$0")/../../scripts/common.sh"

# A line that is replaced counts once, as does one that is only added or only removed.
changed=$({ diff "$root"/examples/libtorch_zero/{before,after}.cpp || true; } | awk '
  function count() { sum += old > new ? old : new; old = new = 0 }
  /^</ { ++old } /^>/ { ++new } /^[0-9]/ { count() }
  END { count(); print sum }')
echo "$changed lines changed"
((changed > 0 && changed <= 15)) || die "the example may change at most 15 lines"

export OMP_NUM_THREADS=1
before=$("$1")
after=$("$root/scripts/mpi-local" shm 2 "$2")
paste <(echo "$before") <(echo "$after") | awk '
  { print }
  !(NF == 8 && $2 == $6 && $8 ~ /^[0-9.]+$/ && ($4 - $8) ^ 2 <= 1e-10) { differ = 1 }
  NR == 1 { first = $4 }
  END { exit differ || NR != 6 || !($4 < first / 2) }' || die "the losses differ, or do not fall"
