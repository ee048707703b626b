#!/usr/bin/env bash
# Shard the target over this machine's eight cards, or over CARDS of them. All arguments go to run_generation.py:
#   scripts/run_eight_cards.sh --model_name_or_path TARGET --assistant_model ASSISTANT
set -euo pipefail
# shellcheck source=scripts/launch_common.sh
source "$(dirname "${BASH_SOURCE[0]}")/launch_common.sh"

cards=${CARDS:-8}
[[ $cards =~ ^[1-9][0-9]*$ ]] || fail "CARDS must be a positive whole number, not '$cards'."
need_deepspeed
exec deepspeed --num_nodes 1 --num_gpus "$cards" --master_port "${MASTER_PORT:-29500}" --no_local_rank \
    "${program[@]}" "$@"
