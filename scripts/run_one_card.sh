#!/usr/bin/env bash
# Decode on one Gaudi card, in bf16 with HPU graphs. All arguments go to run_generation.py:
#   scripts/run_one_card.sh --model_name_or_path TARGET --assistant_model ASSISTANT
set -euo pipefail
# shellcheck source=scripts/launch_common.sh
source "$(dirname "${BASH_SOURCE[0]}")/launch_common.sh"

exec "${PYTHON:-python3}" "${program[@]}" "$@"
