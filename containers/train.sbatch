#!/bin/bash
# Trains on one node or many, and requeues itself until the run is finished.
#
#   sbatch --gpus-per-node=8 containers/train.sbatch algorithm=ilql model.path=... data.train=...
#   sbatch --gpus-per-node=8 --nodes=4 containers/train.sbatch parallel=8b ...
#
# There is one task for each GPU, so change --ntasks-per-node along with --gpus-per-node.
# With no IMAGE it uses the Python of the shell that submitted it. IMAGE=NAME.sif runs under
# Apptainer, and any other IMAGE under Pyxis. A container sees the current folder and MOUNTS=a:a,b:b.
#
#SBATCH --job-name=nemo-rl
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

mounts="$PWD:$PWD${MOUNTS:+,$MOUNTS}"
case "${IMAGE:-}" in
    "") container=() ;;
    *.sif) container=(apptainer exec --nv --bind "$mounts" "$IMAGE") ;;  # --cleanenv would hide Slurm's variables
    *) container=(--container-image="$IMAGE" --container-mounts="$mounts" --container-workdir="$PWD") ;;
esac

# Slurm signals the tasks. This passes on a signal that was sent to the batch shell.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

# A requeued job keeps its id, and so its folder. A run.dir among the arguments takes its place.
# The ranks end each other on a failure; --wait covers one that fails before they have met.
srun --wait=60 --kill-on-bad-exit=0 "${container[@]}" python -m nemo_rl train "run.dir=runs/$SLURM_JOB_ID" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
code=$?

# 75 means saved but not finished. After any other code, a crash or a cancellation included, the job ends.
if [ "$code" = 75 ]; then
    echo "Requeueing job $SLURM_JOB_ID"
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
