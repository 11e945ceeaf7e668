#!/usr/bin/env bash
# dropped_waits.sh CUDA_ZERO_TEST bits|races: shows that the tests would notice a missing wait.
#
# A first run drops nothing, must be clean, and lists the waits between streams, each named
# call.waiter.awaited. Then each is dropped in turn, which must give wrong bits or, under TSan, a
# data race on the side stream that the wait ordered. So a new wait is tested with no change here,
# and one that nothing needs fails until it is removed or listed as redundant.

# shellcheck source=scripts/common.sh
source "$(dirname -- "$0")/../../scripts/common.sh"

program=$1 evidence=$2

# Without one of these the bits are wrong. Without another they depend on who wins a race.
shows_in_bits=' reduce.gradients.main step.host.downloads step.main.uploads '
# In a whole optimizer, step.weights.main has already ordered this one.
redundant=' read.weights.main '

# Whether the output of a run has a failure that the dropped wait explains. The run names the
# threads of each wait that it drops, and TSan those of each race. The main stream and the host do
# not count, since nearly any race has one of them.
explained() {
  awk -F "[ ':]+" '
    function was_unordered(id) { return names[id] in dropped && names[id] !~ /main|host/ }
    /^dropped the wait of / { dropped[$5] = dropped[$7] = any = 1 }
    /^the bits are wrong/ && any { found = 1 }
    /^WARNING: ThreadSanitizer: / { is_race = /data race/; accesses = 0 }
    / of size .* by (main thread|thread T)/ { ids[++accesses] = match($0, /T[0-9]+/) ? substr($0, RSTART, RLENGTH) : "" }
    /^  Thread T[0-9]+ \047/ { names[$3] = $4 }
    /^SUMMARY: ThreadSanitizer: / && is_race && (was_unordered(ids[1]) || was_unordered(ids[2])) { found = 1 }
    END { exit !found }'
}

# noticed WAIT JOB...: threads decide who wins a race, so each job that has the wait gets several tries.
noticed() {
  local seed job
  for seed in {1..20}; do
    for job in "${@:2}"; do
      output=$(TSAN_OPTIONS='halt_on_error=0 symbolize=0 atexit_sleep_ms=0' \
        SHARDSTEP_TEST_DROP_WAIT="$1 $job $seed" \
        "$program" '[dropped_wait]' 2>&1) || true
      if explained <<<"$output"; then
        echo "without $1, job $job goes wrong with seed $seed"
        return
      fi
    done
  done
  return 1
}

listing=$("$program" '[list_waits]' 2>&1) || die "a job goes wrong with no wait dropped: $listing"
tested=0 untested=()
while read -ra words; do
  name=${words[0]}
  if [[ $redundant == *" $name "* ]]; then
    continue
  elif [[ $evidence == races || $shows_in_bits == *" $name "* ]]; then
    noticed "${words[@]}" || die "nothing noticed that $name was dropped; the last try said: $output"
    ((++tested))
  else
    untested+=("$name")
  fi
done < <(sed -n 's/^wait //p' <<<"$listing")

((tested > 0)) || die "no wait was dropped, out of: $listing"
((${#untested[@]} == 0)) || echo "skipped: ${#untested[@]} dropped waits, which show only under TSan"
