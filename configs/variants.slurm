#!/bin/bash
# A job for each variant:  sbatch --array=0-2 variants.slurm CONFIG.toml OUTPUT NAME NAME NAME
# Run the base first, with --variant base, so that they can start from its result.
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
set -euo pipefail

names=("${@:3}")
srun likelihood-engine run "$1" --output "$2" --variant "${names[SLURM_ARRAY_TASK_ID]}"
