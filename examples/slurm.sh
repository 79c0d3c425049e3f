#!/usr/bin/env bash
# sbatch examples/slurm.sh job.yaml [key=value ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600

export OMP_NUM_THREADS=8
# The seconds that torchrun leaves a run to save. PyTorch 2.11 ignores this, and leaves it 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
# If the hosts' names don't resolve to addresses that the others can reach, name the network interface:
# export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0
first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# In some versions of Slurm, srun doesn't inherit the count of CPUs.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-endpoint "$first_host:29500" --rdzv-id "$SLURM_JOB_ID" \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
  -m isotrain train "$@" &
job=$!

# Ten minutes before the time limit: let the run save, then queue the same command again, which resumes it.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"; wait "$job"; scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$job"
