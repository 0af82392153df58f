#!/bin/bash
# Trains to the end, through any number of time limits and preemptions. See docs/slurm.md.
#
#   sbatch --gpus-per-node=8 --ntasks-per-node=8 slurm/fit.sbatch --config sdgod
#
#SBATCH --job-name=cauvis
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Leaves time for one step and a save. Slurm may send the signal up to a minute earlier.
#SBATCH --signal=USR1@120
set -u

job=$SLURM_JOB_ID
argv=(--trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" "$@")
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    # One task's plain job id stands for the whole array.
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    if [[ $* != *%a* ]]; then
        echo "error: give each task its own run, as in --trainer.default_root_dir runs/%a" >&2
        exit 1
    fi
    argv=("${argv[@]//%a/$SLURM_ARRAY_TASK_ID}")
fi

# Each task runs in this wrapper. Under NCCL the other tasks would wait forever for one that has
# failed, so the wrapper kills them. A stop is no failure, and status 75 means another rank failed.
task='trap : TERM USR1
cauvis-lit fit "$@"
status=$?
if [[ ! $status =~ ^(0|75|124|138|143)$ ]] && ((SLURM_NTASKS > 1)); then
    sleep 3 # For its message to reach the log.
    scancel --signal=KILL "$SLURM_JOB_ID.$SLURM_STEP_ID"
fi
exit $status'

# KillOnBadExit would send the other tasks SIGTERM, which would make an error look like a stop.
# They get ten minutes instead, so that Slurm can detect a lost node and requeue the job.
options=(--kill-on-bad-exit=0 --wait=600 --cpus-per-task="$SLURM_CPUS_PER_TASK")
# Where each task sees only its own GPU, NCCL may not reach the node's others.
[[ -n ${SLURM_GPUS_PER_TASK:-} ]] && options+=(--gpu-bind=none)

# If this script ended on a signal, Slurm would kill the tasks before they have saved.
trap : TERM USR1
srun "${options[@]}" bash -c "$task" task "${argv[@]}"
status=$?

# Out of time, SIGUSR1 or SIGTERM. A job that is no longer running was cancelled, or is requeued.
if [[ $status =~ ^(124|138|143)$ && $(squeue -h -j "$job" -o %T) == RUNNING ]]; then
    scontrol requeue "$job"
fi
exit "$status"
