#!/usr/bin/env bash
# jobs.sh threads|shm|tcp BIN: whole jobs that go wrong end, with a status and a message.

# shellcheck source=tests/hangs/ends.sh
source "$(dirname -- "$0")/ends.sh"

transport=$1 bin=$2
launch=("$root/scripts/mpi-local" "$transport")

job=("${launch[@]}" 3 "$bin/faulty_job" mpi)
[[ $transport != threads ]] || job=("$bin/faulty_job" threads)
late='rank 2 did not join all_[a-z_]+ within 2 s.*\(rank [01] was (gathering|reducing) [a-z]+\)'

ends well '' "${job[@]}" none
ends well '' "${job[@]}" suspended
ends well 'exchange: in place.*cannot be used after fork' "${job[@]}" forks
ends badly 'a bad batch' "${job[@]}" throws
ends badly 'rank 2 has already finished.*was (gathering|reducing)' "${job[@]}" returns
ends badly 'rank 2 is gathering embedding while rank 0 is gathering block' "${job[@]}" strays
ends badly "$late" "${job[@]}" stalls
ends badly "exchange: copying.*$late" "${job[@]}" stalls copying
ends badly 'rank 2 did not join' "${job[@]}" stalls-and-others-return
[[ $transport != threads ]] || exit 0

# A job has a /dev/shm of its own here, so nothing else fills it or leaves files in it. MPI keeps its
# own in memory over TCP.
if [[ $transport == tcp ]]; then
  # shellcheck disable=SC2016 # the inner shell expands these
  with_shm=(unshare --mount bash -c 'mount -t tmpfs -o "size=$0" none /dev/shm || exit
    "$@" && echo ended well; echo "left: $(ls -A /dev/shm) $(df --output=used /dev/shm | xargs)"')
  if "${with_shm[@]}" 1m true &>/dev/null; then
    ends well 'will copy.*raise --shm-size.*ended well' "${with_shm[@]}" 64m "${job[@]}" needs-much
    ends well 'exchange: in place.*ended well' "${with_shm[@]}" 256m "${job[@]}" needs-much
    ends well 'exchange: in place.*left:  Used 0' "${with_shm[@]}" 256m "${job[@]}" is-killed
  else
    say "skipped: a small /dev/shm, because a mount namespace cannot be made here"
  fi
fi

# A signal stops the second thread too, wherever it is.
stopped='rank 2 (stopped in the middle of|did not join) all_[a-z_]+ (for|within) 2 s'
ends badly "$stopped.*was (gathering|reducing)" "${job[@]}" stops
ends badly "$stopped" "${job[@]}" stops-in-transfer
ends badly '' "${job[@]}" is-killed
ends badly 'in MPI_Finalize, but rank 2 did not finish' "${job[@]}" stalls-at-the-end

own=("${launch[@]}" 3 "$bin/faulty_job" own-mpi)
ends well 'nothing was thrown' "${own[@]}" no-overlap
ends badly 'rank 2 failed: a watchdog gave up' "${own[@]}" aborts-from-a-thread
ends badly 'MPI_THREAD_MULTIPLE, or set overlap to false' "${own[@]}" none

if [[ ! -x $bin/train_gpt ]]; then
  say "skipped: train_gpt on MPI, because it is not built"
  exit
fi
gpt=("$bin/train_gpt" --steps 3 --layers 2 --width 64 --context 8 --batch 1 --sample 4)
hash=$("${gpt[@]}" --ranks 4 | grep -o 'weights_hash [0-9a-f]\{16\}')
ends well "ranks 4 .*$hash" "${launch[@]}" 4 "${gpt[@]}" --comm mpi
saves=$(mktemp -d)
trap 'rm -rf "$saves"' EXIT
quietly "${gpt[@]}" --ranks 4 --zero 1 --steps 2 --save "$saves"
ends well "after step 2.*$hash" "${launch[@]}" 4 "${gpt[@]}" --{save,resume}="$saves" --comm mpi
mkdir "$saves"/{0,1}
for host in 0 1; do
  yes "the text of host $host" | head -n 100 >"$saves/$host/text" || true
done
# shellcheck disable=SC2016 # each rank's own shell expands these
on_own_host=(bash -c 'cd "$0/${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" && exec "$@"' "$saves")
ends badly 'do not all find the same data' "${launch[@]}" 2 "${on_own_host[@]}" "${gpt[@]}" --data text --comm mpi
ends badly '--ranks is 3, but MPI started 2' "${launch[@]}" 2 "${gpt[@]}" --ranks 3 --comm mpi
