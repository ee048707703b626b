#!/usr/bin/env bash
# Install gaudi-spec into the Python of Intel's Gaudi container image, with optimum-habana and Habana's DeepSpeed.
#
#   scripts/setup_gaudi.sh [--no-deepspeed]    DeepSpeed is only needed for several cards
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3}
deepspeed=git+https://github.com/HabanaAI/DeepSpeed.git@1.23.0

if [[ $# -gt 1 || ${1:---no-deepspeed} != --no-deepspeed ]]; then
    echo "Usage: scripts/setup_gaudi.sh [--no-deepspeed]" >&2
    exit 2
fi

# With these pinned, a package that wants another torch fails to install instead of replacing the image's.
pins=$(mktemp)
trap 'rm -f "$pins"' EXIT
"$python" - >"$pins" <<'PYTHON'
import sys
from importlib.metadata import distributions

for name in ("habana-torch-plugin", "torch", "torchvision", "torchaudio"):
    found = next(iter(distributions(name=name)), None)
    if found:
        print(f"{name}==={found.version}")
    elif name in ("habana-torch-plugin", "torch"):
        sys.exit(f"{sys.executable} has no {name}. Run this in Intel's Gaudi container image: see docs/gaudi.md.")
PYTHON

install() {
    "$python" -m pip install --constraint "$pins" "$@"
}

install ".[gaudi]"
if [[ $# -eq 0 ]]; then
    install --no-build-isolation "$deepspeed" # its build looks for the image's torch and bridge
fi
echo "Done. To check the card, run: gaudi-spec doctor"
