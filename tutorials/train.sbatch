#!/bin/bash
# Trains for as long as it takes, in jobs no longer than the time limit:
#     sbatch train.sbatch data.root=/data/liver
# Add your site's partition, account and GPUs, such as --gpus-per-node=4 with --ntasks-per-node=4.
#SBATCH --job-name=medtrain
#SBATCH --ntasks-per-node=2
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Two minutes before the limit, SLURM sends SIGUSR1 to the tasks. They save and exit with 128 + 10.
srun python -m medtrain train "$@"
status=$?

# The job keeps its id, and with it its run folder.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
