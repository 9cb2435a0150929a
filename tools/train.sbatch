#!/usr/bin/env bash
# Submit once, and the job finishes across crashes, preemptions and time limits:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gres=gpu:8 --time=4:00:00 tools/train.sbatch CONFIG
#
# Settings, from the environment: PYTHON; for a container, SRUN_ARGS and HOST_PYTHON, a Python
# outside it that has this package and needs neither torch nor OpenMMLab.
#
# No "B:" in --signal: that would warn this shell, and not the ranks. Allow a step and two saves.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A task in a container has no scontrol with which to find the first node.
if [[ -z ${MASTER_ADDR:-} ]]; then
    first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    # With PrivateData=nodes, users may not look at a node. Its name must do then.
    MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p') || true
    export MASTER_ADDR=${MASTER_ADDR:-$first}
fi
# Jobs that share a node need different ports.
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# The tasks get this script's variables, also after `sbatch --export=NONE`.
export SLURM_EXPORT_ENV=ALL
# From Slurm 22.05 to 23.11.0, srun does not inherit --cpus-per-task, but it reads this.
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
read -ra extra <<<"${SRUN_ARGS:-}"
# `run` starts srun again after a crash, and requeues a job that has no scontrol to do it with.
# Put your own script in place of the last line if you like.
exec "${HOST_PYTHON:-${PYTHON:-python}}" -m mm_trainhooks run -- \
    srun --kill-on-bad-exit=1 ${extra[@]+"${extra[@]}"} \
    "${PYTHON:-python}" -u -m mm_trainhooks train "$@" --launcher=slurm
