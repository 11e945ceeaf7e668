#!/usr/bin/env bash
# answers.sh PROGRAM DRIVER_FOLDER: what shardstep-plan says, and how it exits.

# shellcheck source=scripts/common.sh
source "$(dirname -- "$0")/../../scripts/common.sh"

program=$1 driver=$2
unset SHARDSTEP_ISA
if ! command -v jq >/dev/null; then
  say "skipped: shardstep-plan's answers, for want of jq"
  exit
fi

# says STATUS TEXT FLAG...
says() {
  local status=0
  output=$("$program" "${@:3}" 2>&1) || status=$?
  [[ $status == "$1" && $output == *"$2"* ]] ||
    die "expected status $1 and '$2' from ${*:3}, but got $status and: $output"
}

# holds STATUS JQ_CONDITION FLAG...
holds() {
  says "$1" '' --json "${@:3}"
  jq --exit-status "$2" <<<"$output" >/dev/null || die "expected $2 from ${*:3}, but got: $output"
}

holds 0 ".isa == \"$(best_isa)\" and .threads > 0 and (.limits | length) > 0 and .stage == null"
says 0 'MemAvailable'
says 0 '--ranks-per-host' --help

# The ZeRO paper's bytes for each parameter, on 64 ranks.
paper=(16 '4 + 12/64' '2 + 14/64' '16/64')
for stage in 0 1 2 3; do
  holds 0 ".stage == $stage and (.model_state_bytes / 7.5e9 / (${paper[stage]}) - 1 | fabs) < 1e-5" \
    --parameters 7.5e9 --ranks 64 --zero "$stage" --host-memory 1TiB
done
holds 0 '.model_state_bytes / 1e8 | round == 156' --parameters 1T --ranks 1024 --host-memory 1TB
holds 0 '.model_state_bytes / 1e9 | round == 12' --parameters 1B --optimizer lion --host-memory 1TB
for rule in sgd:8 momentum_sgd:12 lamb:16 muon:12; do
  holds 0 ".model_state_bytes / 1e9 | round == ${rule#*:}" \
    --parameters 1B --optimizer "${rule%:*}" --host-memory 1TB
done
holds 0 '(.model_state_bytes / 1e8 | round == 130) and .notes == []' \
  --parameters 1B --optimizer muon --embeddings 250M --host-memory 1TB
# Muon has as many states as Lion, and room for a whole matrix on top.
holds 0 '.fits' --parameters 1B --optimizer lion --host-memory 1TB
holds 0 ".tiers.host.buffers > $(jq .tiers.host.buffers <<<"$output") + 1e9 / 17 / 3 * 4" \
  --parameters 1B --optimizer muon --host-memory 1TB
says 2 '--embeddings is more than --parameters' --parameters 1M --embeddings 2M
holds 0 '.model_state_bytes / 1e9 | round == 18' --parameters 1B --accumulate 2 --host-memory 1TB
holds 0 '.tiers.host.weights / 1e9 | round == 4' --parameters 1B --precision fp32 --host-memory 1TB

# Advice that other advice covers is left out.
holds 1 '.problem | endswith("It would fit at ZeRO stage 1")' --parameters 1B --ranks 8 --zero 0 --host-memory 60GB

# The ranks of one host keep one copy of the weights, unless they are told to copy.
four=(--parameters 1B --ranks 4 --zero 2 --host-memory 1TB)
holds 0 '(.tiers.host.weights / 1e8 | round) == 5 and .shared_bytes > 2e9' "${four[@]}"
says 0 'in /dev/shm' "${four[@]}"
for flags in --no-shared-memory --ranks-per-host=2; do
  holds 0 '(.tiers.host.weights / 1e8 | round) == 20 and .shared_bytes == 0' "${four[@]}" "$flags"
done

# Replicas divide the ranks that share a model.
holds 0 '.replicas == 8 and (.model_state_bytes / 1e9 | round) == 14' \
  --parameters 7B --ranks 64 --replicas 8 --gpu-memory 80GB --host-memory 1TB
says 1 'in 2 replicas' --parameters 7B --ranks 64 --replicas 8 --gpu-memory 8GB --host-memory 1TB
says 2 'ranks, which is 64' --parameters 7B --ranks 64 --replicas 7

# Numbers are decimal, and the last of a repeated flag counts.
holds 0 '.ranks == 10' --parameters 1M --ranks 3 --ranks=010 --host-memory 1TB

# Each rank fits the host, but two do not.
pair=(--parameters 1B --ranks 2 --zero 1 --host-memory '15 GB')
holds 0 .fits "${pair[@]}" --ranks-per-host 1
holds 1 '.fits == false and (.problem | contains("2 ranks") and contains("--host-memory"))' "${pair[@]}"
says 1 'under --memory-budget' --parameters 100M --memory-budget 1g
says 1 'under --disk' --parameters 1B --offload nvme --disk 10GB --host-memory 64GiB
holds 0 '.planned_bytes < 1e9 and .tiers.disk.total >= 16e9' \
  --parameters 1B --offload nvme --host-memory 2GiB

says 0 'The disk was not checked' --parameters 1B --offload nvme --host-memory 2GiB
holds 1 '.ranks == 2' --parameters 7B --host-memory 64GiB --gpu-memory 24GiB --ranks-per-host 2

# Advice can be followed.
small=(--parameters 8B --ranks 8 --gpu-memory 10GiB --host-memory 96GiB)
says 1 'with the states offloaded to the host' "${small[@]}"
says 0 'The job fits' "${small[@]}" --offload cpu --states-only

# The cases in docs/memory.md.
cards=(--parameters 6B --ranks 2 --zero 2 --offload cpu --gpu-memory 24GB)
says 1 'offloaded to disk' "${cards[@]}" --host-memory 64GiB
says 0 'The job fits' "${cards[@]}" --host-memory 96GiB
says 0 'The job fits' --parameters 8B --ranks 8 --gpu-memory 24GiB --reserve 4GiB --host-memory 256GiB

LD_LIBRARY_PATH=$driver holds 1 '.cuda == "12.8" and .gpus[1].name == "Card \"1\"" and
  (.problem | contains("GPU 1"))' --parameters 1.5B --ranks 2 --device cuda
LD_LIBRARY_PATH=$driver says 0 'The job fits' --parameters 1B --device cuda

# Configs. Each gives the plan of the flags that spell it out.
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
config=$folder/ds.json
with_config=(--parameters 1B --ranks 4 --host-memory 1TB --config "$config")
# plans_as 'FLAG...' FLAG...: the first are in place of the config, and the rest beside it.
plans_as() {
  local flags
  read -ra flags <<<"$1"
  holds 0 . --parameters 1B --ranks 4 --host-memory 1TB "${flags[@]}"
  holds 0 "del(.notes, .shared_memory_bytes) == $(jq 'del(.notes, .shared_memory_bytes)' <<<"$output")" \
    "${with_config[@]}" "${@:2}"
}

echo '{}' >"$config"
plans_as '--zero 0 --precision fp32'
echo '{fp16: {enabled: "auto"}, zero_optimization: {stage: "auto"}}' >"$config"
plans_as ''

cat >"$config" <<'JSON'
{
  "train_batch_size": 64, "train_micro_batch_size_per_gpu": 4,
  "optimizer": {"type": "LION", "params": {"lr": RATE}},
  "fp16": {"enabled": True},
  "zero_optimization": {
    "stage": 2, "overlap_comm": false,
    "offload_optimizer": {"device": "nvme"}, "offload_param": {"device": "nvme"},
  },
}
JSON
spelt='--zero 2 --accumulate 4 --optimizer lion --precision fp16 --no-overlap --offload nvme'
plans_as "$spelt"
for flags in '--zero 3' '--accumulate 1' '--optimizer adam' '--precision fp32' '--offload none' \
  '--zero 3 --states-only' '--zero 3 --offload cpu --gpu-memory 80GB'; do
  read -ra words <<<"$flags"
  plans_as "$spelt $flags" "${words[@]}"
done

echo '{bf16: true, zero_optimization: {stage: 3, mics_shard_size: 2}}' >"$config"
plans_as '--replicas 2'
plans_as '--replicas 4' --replicas 4

echo '{bf16: true, zero_optimization: {stage: 2, cpu_offload: true}}' >"$config"
plans_as '--zero 2 --offload cpu --gpu-memory 24GB' --gpu-memory 24GB
holds 0 '.device == "cpu" and (.notes[0] | contains("give --gpu-memory"))' "${with_config[@]}"
LD_LIBRARY_PATH=$driver holds 0 '.device == "cuda" and .notes == []' "${with_config[@]}" --ranks-per-host 1

echo "{zero_optimization: {stage: 1, offload_optimizer: {device: nvme, nvme_path: '$program'}}}" >"$config"
says 2 'it is a file' --parameters 1M --config "$config"
says 0 "the free space in '$folder'" --parameters 1M --config "$config" --offload-dir "$folder"

for case in 'sgd:type: SGD' 'momentum_sgd:type: SGD, params: {momentum: 0.9}' 'lamb:type: Lamb' \
  'momentum_sgd:type: SGD, params: {momentum: MOMENTUM}' 'muon:type: Muon'; do
  echo "{bf16: true, zero_optimization: {stage: 3}, optimizer: {${case#*:}}}" >"$config"
  plans_as "--optimizer ${case%%:*}"
done

# Only what memory depends on must make sense.
cat >"$config" <<'JSON'
{
  "train_batch_size": $BATCH,
  "optimizer": {"type": "OneBitAdam"}, "scheduler": {"type": "StepLR"}, "steps_per_print": 10,
  "bf16": {"enabled": true}, "gradient_clipping": CLIP,
  "zero_optimization": {"stage": STAGE, "ofload_param": {}}
}
JSON
says 2 "ds.json:5: zero_optimization.stage: expected a whole number" "${with_config[@]}"
plans_as '--zero 1' --zero 1
says 0 "ds.json:3: optimizer.type: 'OneBitAdam' is not supported" "${with_config[@]}" --zero 1
holds 0 '.notes | length == 4 and (.[3] | endswith("did you mean offload_param?"))' \
  "${with_config[@]}" --zero 1
holds 0 '.stage == 1' --parameters 1M --config <(echo 'zero_optimization: true')
says 2 "cannot read '$folder/none.json'" --config "$folder/none.json"

says 2 "--parameters: '7 GB' is not a count" --parameters '7 GB'
says 2 "--parameters: '1e30' is out of range" --parameters 1e30
says 2 "--parameters needs a count from 1" --parameters 0
says 2 "--host-memory: 'lots' is not a size" --host-memory lots
says 2 "unknown flag '--zeor'; --help lists the flags" --zeor 2
says 2 '--json takes no value' --json=yes
says 2 'more than --ranks 1' --ranks 1 --ranks-per-host 2
says 2 'it is a file' --parameters 1M --offload nvme --offload-dir "$program"
says 2 'needs ZeRO stage 1 or higher' --parameters 1B --zero 0 --offload nvme
says 2 'leave out --device cpu' --parameters 1B --device cpu --offload cpu
echo "every answer is right"
