#!/usr/bin/env bash
# usage: dist_train.sh CONFIG GPUS [flags of train.py...]      Without GPUs, the ranks use the CPU.
# Settings, from the environment: NNODES, NODE_RANK, MASTER_ADDR, PORT, PYTHON.
# Kubeflow sets torchrun's own PET_* variables instead, and a flag would override them.
set -euo pipefail
config=${1:?usage: dist_train.sh CONFIG GPUS [flags of train.py...]}
gpus=${2:?usage: dist_train.sh CONFIG GPUS [flags of train.py...]}

# torchrun kills its ranks this many seconds after a SIGTERM. Older versions always take 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
# These would kill torchrun and orphan its ranks. The ranks install handlers of their own.
trap '' USR1 USR2
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="${NNODES:-${PET_NNODES:-1}}" --node_rank="${NODE_RANK:-${PET_NODE_RANK:-0}}" \
    --master_addr="${MASTER_ADDR:-${PET_MASTER_ADDR:-127.0.0.1}}" \
    --master_port="${PORT:-${PET_MASTER_PORT:-29500}}" --nproc_per_node="$gpus" \
    "$(dirname "$0")/train.py" "$config" --launcher pytorch "${@:3}"
