#!/bin/bash
# sbatch --gpus-per-node=8 examples/slurm/train.sbatch experiment=mine DISTRIBUTED.NUM_PROC_PER_NODE=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=100  # for the ranks to save in
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" hookreg train CHECKPOINT.DIR="runs/$SLURM_JOB_ID" \
    DISTRIBUTED.NUM_NODES="$SLURM_JOB_NUM_NODES" DISTRIBUTED.RENDEZVOUS="$first:29400" "$@"
status=$?

# --requeue covers preemption and failed nodes, but not the time limit. 138 is a save on SIGUSR1.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
