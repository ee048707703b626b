#!/usr/bin/env bash
# Decode one prompt on the CPU with and without an assistant. Further arguments go to run_generation.py.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh" .venv -r requirements.txt
quantize=none
for compiler in ${CC:-cc gcc clang}; do
    command -v "$compiler" >/dev/null && quantize=int8
done
[ $quantize = int8 ] || echo "There is no C compiler, so the models run unquantized: slowly, and in 8 GB of memory." >&2
exec "$root/.venv/bin/python" "$root/run_generation.py" --device cpu --quantize $quantize \
    --model_name_or_path HuggingFaceTB/SmolLM2-1.7B-Instruct \
    --assistant_model HuggingFaceTB/SmolLM2-135M-Instruct \
    --use_chat_template --compare \
    --prompt "Write a Python function that merges two sorted lists." "$@"
