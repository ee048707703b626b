#!/usr/bin/env bash
# FP8 on a Gaudi: measure the target's activations once, then decode with the scales that they give.
#
#   scripts/fp8.sh measure|quantize|both ARGUMENT...    the arguments are run_generation.py's
#
# Measurements go to ./hqt_output, so run both steps from one folder. QUANT_CONFIG, if set, replaces the second
# step's config. LAUNCHER starts several cards, as in LAUNCHER="deepspeed --num_gpus 8".
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
read -ra launcher <<<"${LAUNCHER:-${PYTHON:-python3}}"

step=${1:-}
if [[ ! $step =~ ^(measure|quantize|both)$ || $# -lt 2 ]]; then
    echo "Usage: scripts/fp8.sh measure|quantize|both --model_name_or_path MODEL [more arguments]" >&2
    exit 2
fi
shift

run() {
    QUANT_CONFIG=$1 "${launcher[@]}" "$root/run_generation.py" --device hpu --bf16 "${@:2}"
}

if [[ $step != quantize ]]; then
    brief=(--warmup 0 --n_iterations 1)
    if [[ $step == both ]]; then # the user's --output_dir is for the second step's answers
        scratch=$(mktemp -d)
        trap 'rm -rf "$scratch"' EXIT
        brief+=(--output_dir "$scratch")
    fi
    run "$root/quantization_config/maxabs_measure.json" "$@" "${brief[@]}"
fi
if [[ $step != measure ]]; then
    run "${QUANT_CONFIG:-$root/quantization_config/maxabs_quant.json}" "$@"
fi
