#!/usr/bin/env bash
# usage: dist_train.sh CONFIG GPUS [flags of train.py...]      Without GPUs, the ranks use the CPU.
# Settings, from the environment: NNODES, NODE_RANK, MASTER_ADDR, PORT, PYTHON.
set -euo pipefail
config=${1:?usage: dist_train.sh CONFIG GPUS [flags of train.py...]}
gpus=${2:?usage: dist_train.sh CONFIG GPUS [flags of train.py...]}

# These would kill torchrun and orphan its ranks. The ranks install handlers of their own.
trap '' USR1 USR2
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" --nproc_per_node="$gpus" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    "$(dirname "$0")/train.py" "$config" --launcher pytorch "${@:3}"
