#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# sbatch examples/requeue.sbatch CONFIG [key=value ...]
# covey pauses before the job's end and exits with 75. The same line then goes on from there.

# In an array, one task's SLURM_JOB_ID stands for all the tasks.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# If srun killed the other ranks at the first one's 75, it would exit with 143.
srun --kill-on-bad-exit=0 covey run "$@" --resume --out "runs/job-$job"
status=$?
if [ "$status" -eq 75 ]; then
  scontrol requeue "$job"
fi
exit "$status"
