#!/usr/bin/env bash
# usage: slurm_train.sh PARTITION JOB_NAME CONFIG WORK_DIR [flags of train.py...]
# Settings, from the environment: GPUS, GPUS_PER_NODE, CPUS_PER_TASK, SRUN_ARGS, PYTHON.
# GPUS_PER_NODE=0 runs GPUS ranks on the CPU.
#
# Slurm requeues only batch jobs. Run by hand, this saves and exits when it is stopped; to have the
# job finish by itself, submit train.sbatch.
set -euo pipefail
(($# >= 4)) || { sed -n 's/^# usage/usage/p' "$0" >&2; exit 2; }
per_node=${GPUS_PER_NODE:-8}
placement=()
((per_node == 0)) || placement=(--gres="gpu:$per_node" --ntasks-per-node="$per_node")
read -ra extra <<<"${SRUN_ARGS:-}"

exec srun --partition="$1" --job-name="$2" --ntasks="${GPUS:-8}" \
    --cpus-per-task="${CPUS_PER_TASK:-5}" --kill-on-bad-exit=1 --signal=USR1@120 \
    ${placement[@]+"${placement[@]}"} ${extra[@]+"${extra[@]}"} \
    "${PYTHON:-python}" -u "$(dirname "$0")/train.py" "$3" --work-dir="$4" --launcher=slurm "${@:5}"
