#!/usr/bin/env bash
# Submit it from the project's folder. That folder and GAUDI_SPEC_STORAGE must be shared by the nodes.
#   sbatch scripts/cloud/slurm.sbatch --model_name_or_path TARGET --assistant_model ASSISTANT
# `sinfo -o %G` shows what your cluster calls its cards. With fewer than 8 a node, set CARDS as well as --gres.
#SBATCH --job-name=gaudi-spec
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --time=02:00:00
#SBATCH --output=gaudi-spec-%j.out
set -euo pipefail

# Slurm runs a copy of this file, so its own path says nothing of the project's.
cd "${SLURM_SUBMIT_DIR:?Submit this file with sbatch.}"
if [[ ! -x scripts/cloud/instance.sh ]]; then
    echo "Submit this file from the project's folder, not from $PWD." >&2
    exit 2
fi

export GAUDI_SPEC_STORAGE=${GAUDI_SPEC_STORAGE:-$HOME/gaudi-spec-data}
export HOSTFILE=$GAUDI_SPEC_STORAGE/hostfiles/$SLURM_JOB_ID
mkdir -p "${HOSTFILE%/*}"
scontrol show hostnames "$SLURM_JOB_NODELIST" | awk -v cards="${CARDS:-8}" '{ print $1, "slots=" cards }' >"$HOSTFILE"

exec srun --kill-on-bad-exit=1 scripts/cloud/instance.sh scripts/run_nodes.sh "$@"
