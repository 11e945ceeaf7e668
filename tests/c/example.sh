#!/usr/bin/env bash
# example.sh BIN: examples/c_trainer trains alike before and after, and takes few lines to change.
set -euo pipefail

root=$(dirname -- "$(readlink -f -- "$0")")/../..

# The lines of after.c, blank ones included, that are new or edited.
changed=$({ diff "$root"/examples/c_trainer/{before,after}.c || true; } | grep -c '^>')
echo "$changed changed lines"
((changed <= 20))

before=$("$1/c_trainer_before")
for ranks in 1 3; do
  after=$("$root/scripts/mpi-local" shm "$ranks" "$1/c_trainer_after")
  # Each half of a line is "step T: loss L".
  paste <(echo "$before") <(echo "$after") | awk '
    { print }
    NF != 8 || $2 != $6 || $8 !~ /^[0-9.]+$/ || ($4 - $8) ^ 2 > 1e-6 ^ 2 { differ = 1 }
    NR == 1 { first = $4 }
    { last = $4 }
    END { exit differ || NR != 20 || last > first / 10 }'
done
