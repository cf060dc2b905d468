#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# sbatch examples/requeue.sbatch CONFIG [key=value ...]
# covey pauses before the job's end and exits with 75. The same line then goes on from there.

srun --kill-on-bad-exit covey run "$@" --resume --out "runs/job-$SLURM_JOB_ID"
status=$?
if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
