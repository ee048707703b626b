#!/usr/bin/env bash
# Decode one prompt on the CPU with and without an assistant. Further arguments go to run_generation.py.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh" .venv -r requirements.txt
exec "$root/.venv/bin/python" "$root/run_generation.py" --device cpu --quantize int8 \
    --model_name_or_path HuggingFaceTB/SmolLM2-1.7B-Instruct \
    --assistant_model HuggingFaceTB/SmolLM2-135M-Instruct \
    --use_chat_template --no-ignore_eos --compare \
    --prompt "Write a Python function that merges two sorted lists." "$@"
