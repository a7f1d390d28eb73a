#!/bin/bash
# A run that survives its time limit and a dead node:  sbatch run.slurm CONFIG.toml OUTPUT
# Submit it with the environment active. Try `srun likelihood-engine doctor` in its place first.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the limit, Slurm sends SIGTERM to the run, which saves a checkpoint.
#SBATCH --signal=TERM@300
set -uo pipefail

# A marker is the lock where there is no flock. Only an earlier attempt of this job can have left it.
if ((${SLURM_RESTART_COUNT:-0} > 0)); then rm -f "$2/run.marker"; fi

srun likelihood-engine run "$1" --output "$2"
status=$?
# 143 is a stop on SIGTERM. After scancel the job is ending anyway, and cannot be requeued.
if ((status == 143)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
