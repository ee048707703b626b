#!/usr/bin/env bash
# Build the source archive and, from it, the wheel. Install that with no extras, and use it outside the checkout.
set -euo pipefail
unset PYTHONPATH # or the checkout could stand in for the wheel
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$root/.venv/bin/python" -m build --outdir dist "$root" >build.log 2>&1 || { cat build.log && exit 1; }
"$root/tests/support/linked_env.sh" env
env/bin/python -m pip install --quiet --no-compile dist/*.whl

installed=$(env/bin/python -c 'import gaudi_spec; print(gaudi_spec.__path__[0])')
diff --recursive --brief --exclude __pycache__ "$root/gaudi_spec" "$installed"

env/bin/gaudi-spec generate --device cpu --quantize int8 --model openai-community/gpt2 \
    --assistant_model distilbert/distilgpt2 --num_assistant_tokens 3 --max_new_tokens 24 --compare \
    --prompt "Alan Turing theorized that" --output_dir out --log_level warning >/dev/null
env/bin/python - <<'PYTHON'
import json, subprocess

results = json.load(open("out/results.json"))
assert results["runner"] == "native" and results["comparison"]["identical"] and results["speculation"]["accepted"], results
refusal = subprocess.run(["env/bin/gaudi-spec", "serve", "--model", "openai-community/gpt2"], capture_output=True, text=True)
assert refusal.returncode and 'pip install "gaudi-spec[serve]"' in refusal.stderr, refusal
print("The wheel works.")
PYTHON
