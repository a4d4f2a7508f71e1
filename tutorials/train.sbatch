#!/bin/bash
# Trains for as long as it takes, in jobs no longer than the time limit:
#     sbatch train.sbatch data.root=/data/liver
# Add your site's partition, account, memory and GPUs, such as --gpus-per-node=4 with --ntasks-per-node=4.
# Avoid --gpus-per-task, which hides each task's GPU from the others and can break NCCL.
#SBATCH --job-name=medtrain
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Two minutes before the limit, SLURM sends SIGUSR1 to the tasks. They save and exit with 128 + 10.
# In some releases of SLURM, srun does not inherit the job's CPUs per task.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python -m medtrain train "$@"
status=$?

# The job keeps its id, and with it its run folder.
if [ "$status" -eq 138 ]; then
    job=$SLURM_JOB_ID
    # One element of an array has the id of the whole array, so that id would requeue them all.
    if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
        job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    fi
    scontrol requeue "$job"
fi
exit "$status"
