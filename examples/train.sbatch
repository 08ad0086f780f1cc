#!/bin/bash
# Training on two nodes:  sbatch examples/train.sbatch /scratch/shards/ntu60 /scratch/runs/ntu60
# A requeued or resubmitted job resumes from its last complete epoch.
# For the rgb stream on nodes with no network, run `jolo fetch` first and export HF_HUB_OFFLINE=1.
#SBATCH --job-name=jolo-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=6
#SBATCH --mem=64G
#SBATCH --time=08:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" jolo train --data "$1" --out "$2" "${@:3}"
