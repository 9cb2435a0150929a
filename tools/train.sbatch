#!/usr/bin/env bash
# Submit once, and the job finishes across preemptions and time limits:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gres=gpu:8 --time=4:00:00 tools/train.sbatch CONFIG
#
# No "B:" in --signal: that would warn this shell, and not the ranks. Allow a step and two saves.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Jobs that share a node need different ports.
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# The warning goes only to what srun started. Put your own script in place of this one if you like.
exec srun --kill-on-bad-exit=1 "${PYTHON:-python}" -u -m mm_trainhooks train "$@" --launcher=slurm
