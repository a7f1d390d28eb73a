#!/bin/bash
# Strong and weak scaling on GPU nodes, one process for each GPU. Submit it from the checkout,
# with the environment active. To sample instead, the one line needed is
#   srun likelihood-engine run CONFIG.toml --output DIR
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
set -euo pipefail

for ((tasks = 1; tasks <= SLURM_NTASKS; tasks *= 2)); do
    nodes=$(((tasks + SLURM_NTASKS_PER_NODE - 1) / SLURM_NTASKS_PER_NODE))
    # A step would otherwise get all of its nodes' cards, and share them out among fewer tasks.
    each=$((tasks / nodes))
    step=(srun --nodes="$nodes" --ntasks="$tasks" --ntasks-per-node="$each" --gpus-per-node="$each")
    "${step[@]}" python -m benchmarks.scaling point --kind strong --samples 100000000 --chains 16
    "${step[@]}" python -m benchmarks.scaling point --kind weak --samples 10000000 --chains 16
done
python -m benchmarks.scaling plot
