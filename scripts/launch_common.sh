# shellcheck shell=bash
# Sourced by the run_*.sh scripts. Sets `program` to run_generation.py with their defaults, which later flags override.

fail() {
    echo "${0##*/}: $1" >&2
    exit 2
}

need_deepspeed() {
    command -v deepspeed >/dev/null || fail "deepspeed is not installed. Run scripts/setup_gaudi.sh."
}

project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
storage=${GAUDI_SPEC_STORAGE:-$HOME/gaudi-spec-data}

if [[ -z ${PT_HPU_RECIPE_CACHE_CONFIG+set} ]]; then
    recipes=$storage/recipes/node${NODE_RANK:-0}
    [[ $recipes != *,* ]] || fail "The recipe cache cannot have a comma in its path. Set GAUDI_SPEC_STORAGE to another."
    mkdir -p "$recipes" || fail "Set GAUDI_SPEC_STORAGE to a folder that you can write to."
    export PT_HPU_RECIPE_CACHE_CONFIG="$recipes,false,8192" # the folder, whether to empty it first, its size in MB
fi

# shellcheck disable=SC2034 # the caller runs it
program=("$project/run_generation.py" --device hpu --bf16 --use_hpu_graphs)
for argument; do
    # A new folder has nothing to resume, so the run would start over without a word.
    [[ $argument =~ ^--resu(me?)?$ ]] && return
done
program+=(--output_dir "$storage/results/$(date +%Y%m%d-%H%M%S)-${SLURM_JOB_ID:-$$}")
