# shellcheck shell=bash
# Installs PyTorch and builds finetune on its libtorch. Source it; it sets $python and $finetune.

# shellcheck source=scripts/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../../scripts/common.sh"

folder=$root/build/finetune
require_packages libcli11-dev "${mpi_packages[@]}"
require_python_packages "$folder/venv" "$root/examples/finetune/requirements.txt"
build_in "$folder" -DSHARDSTEP_TORCH=ON -DSHARDSTEP_BUILD_EXAMPLES=ON \
  -DCMAKE_PREFIX_PATH="$(echo "$folder"/venv/lib/python3*/site-packages/torch)" -- finetune

# shellcheck disable=SC2034 # for the scripts that source this one
python=$folder/venv/bin/python finetune=$folder/bin/finetune
