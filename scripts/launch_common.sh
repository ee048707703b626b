# shellcheck shell=bash
# Sourced by the launch scripts. Sets `program` to run_generation.py with their defaults, which later flags override.

fail() {
    echo "${0##*/}: $1" >&2
    exit 2
}

need_deepspeed() {
    command -v deepspeed >/dev/null || fail "deepspeed is not installed. Run scripts/setup_gaudi.sh."
}

project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
storage=${GAUDI_SPEC_STORAGE:-$HOME/gaudi-spec-data}
mkdir -p "$storage" || fail "Set GAUDI_SPEC_STORAGE to a folder that you can write to."

# Recipes stay on this machine's own disk, since the storage folder may be shared over NFS.
if [[ -z ${GAUDI_SPEC_RECIPES+set} ]]; then
    export GAUDI_SPEC_RECIPES=${TMPDIR:-/var/tmp}/gaudi-spec-recipes-$UID
    (umask 077 && mkdir -p "$GAUDI_SPEC_RECIPES") || true
    [[ -O $GAUDI_SPEC_RECIPES && ! -L $GAUDI_SPEC_RECIPES ]] ||
        fail "Cannot make $GAUDI_SPEC_RECIPES your own. Set GAUDI_SPEC_RECIPES to a folder on a local disk."
fi

# shellcheck disable=SC2034 # the caller runs it
program=("$project/run_generation.py" --device hpu --bf16 --use_hpu_graphs)
for argument; do
    # A new folder has nothing to resume, so the run would start over without a word.
    [[ $argument =~ ^--resu(me?)?$ ]] && return
done
program+=(--output_dir "$storage/results/$(date +%Y%m%d-%H%M%S)-${SLURM_JOB_ID:-$$}")
