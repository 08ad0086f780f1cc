#!/bin/bash
# Extraction as a job array:  sbatch examples/extract.sbatch ntu60 /data/ntu60 /scratch/shards/ntu60
# Submit it again to finish whatever timed out. The parts share no file that they write.
#SBATCH --job-name=jolo-extract
#SBATCH --array=0-7
#SBATCH --cpus-per-task=16
#SBATCH --gpus=1
#SBATCH --mem=32G
#SBATCH --time=01:00:00
#SBATCH --requeue
set -euo pipefail

# When resubmitting only some tasks of the array, set PARTS to its full size.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" jolo extract --dataset "$1" --root "$2" --out "$3" \
  --part "$SLURM_ARRAY_TASK_ID/${PARTS:-$SLURM_ARRAY_TASK_COUNT}" "${@:4}"
