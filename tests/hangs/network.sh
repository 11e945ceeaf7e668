#!/usr/bin/env bash
# network.sh BIN: whole jobs on two hosts that are joined by slow links.

# shellcheck source=tests/hangs/ends.sh
source "$(dirname -- "$0")/ends.sh"

bin=$1
hosts=("$root/scripts/mpi-hosts" 2 2 100mbit -x ASAN_OPTIONS)
if [[ $(mpirun --version) != *'Open MPI'* ]] || ! timeout 60 "${hosts[@]}" true &>/dev/null; then
  say "skipped: hosts with links of their own, which need Open MPI, iproute2 and the right to make namespaces"
  exit
fi

job=("${hosts[@]}" "$bin/faulty_job" mpi)
ends well 'several hosts; sums in groups of 2' "${job[@]}" none
ends badly 'rank 3 is gathering embedding while rank 0 is gathering block' "${job[@]}" strays
ends badly ': rank 3 did not join all_[a-z_]+ within 2 s' "${job[@]}" stalls
ends badly ': rank 3 (stopped in the middle of|did not join) all_[a-z_]+ (for|within) 2 s' "${job[@]}" stops
ends badly '' "${job[@]}" is-killed

if [[ ! -x $bin/train_gpt ]]; then
  say "skipped: train_gpt on two hosts, because it is not built"
  exit
fi
saves=$(mktemp -d)
trap 'rm -rf "$saves"' EXIT
gpt=("$bin/train_gpt" --steps 3 --layers 2 --width 64 --context 8 --batch 1 --sample 4 --precision fp32)
hash_of() { "$@" | grep -o 'weights_hash [0-9a-f]\{16\}'; }
in_groups=$(hash_of "${gpt[@]}" --ranks 4 --replicas 2)
in_one=$(hash_of "${gpt[@]}" --ranks 4)
[[ $in_groups != "$in_one" ]] || die "the order of the sum does not show in $in_one"
ends well "$in_groups" "${hosts[@]}" "${gpt[@]}" --comm mpi --export "$saves/on-hosts.safetensors"
ends well "$in_groups" "${hosts[@]}" "${gpt[@]}" --comm mpi --replicas 2
ends well "$in_one" "${hosts[@]}" "${gpt[@]}" --comm mpi --group-size 4
ends well "span hosts.*$in_groups" "${hosts[@]}" --map-by node "${gpt[@]}" --comm mpi
ends well 'native sums.*val_loss' "${hosts[@]}" "${gpt[@]}" --comm mpi --reduction native
quietly "${gpt[@]}" --ranks 4 --replicas 2 --export "$saves/here.safetensors"
cmp "$saves/on-hosts.safetensors" "$saves/here.safetensors"
quietly "${gpt[@]}" --ranks 4 --steps 1 --save "$saves"
ends well "$in_one" "${hosts[@]}" "${gpt[@]}" --comm mpi --resume "$saves"
