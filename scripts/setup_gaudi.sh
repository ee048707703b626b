#!/usr/bin/env bash
# Install gaudi-spec into the Python of either of Intel's Gaudi container images.
#
#   scripts/setup_gaudi.sh [--no-deepspeed] [--optimum-habana | --no-optimum-habana]
#
# DeepSpeed is only needed for several cards. optimum-habana needs transformers 4.55, and newer model families need 5.
# It is the default on Intel's fork of torch, unless transformers 5 is there already.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3}

deepspeed=yes optimum=
for argument; do
    case $argument in
        --no-deepspeed) deepspeed=no ;;
        --optimum-habana) optimum=yes ;;
        --no-optimum-habana) optimum=no ;;
        *)
            echo "Usage: scripts/setup_gaudi.sh [--no-deepspeed] [--optimum-habana | --no-optimum-habana]" >&2
            exit 2
            ;;
    esac
done

# With these pinned, a package that wants another torch fails to install instead of replacing the image's.
pins=$(mktemp)
trap 'rm -f "$pins"' EXIT
default=$(
    "$python" - "$pins" <<'PYTHON'
import sys
from importlib.metadata import distributions
from pathlib import Path

names = ("habana-torch-plugin", "torch", "torchvision", "torchaudio", "transformers")
versions = {name: found.version for name in names if (found := next(iter(distributions(name=name)), None))}
for name in ("habana-torch-plugin", "torch"):
    if name not in versions:
        sys.exit(f"{sys.executable} has no {name}. Run this in Intel's Gaudi container image: see docs/gaudi.md.")
transformers = versions.pop("transformers", "4.")
Path(sys.argv[1]).write_text("".join(f"{name}==={version}\n" for name, version in versions.items()))
intels_torch = versions["torch"].partition("+")[2].startswith(("git", "hpu"))
print("yes" if intels_torch and transformers.startswith("4.") else "no")
PYTHON
)

install() {
    "$python" -m pip install --constraint "$pins" "$@"
}

if [[ ${optimum:-$default} == yes ]]; then
    echo "Installing with optimum-habana and transformers 4.55. For transformers 5, pass --no-optimum-habana."
    install ".[gaudi]"
    source=git+https://github.com/HabanaAI/DeepSpeed.git@1.23.0
else
    echo "Installing with transformers 5, whose own model classes will run. For 4.55, pass --optimum-habana."
    install . "transformers>=5" accelerate
    source="deepspeed>=0.20"
fi
if [[ $deepspeed == yes ]]; then
    DS_BUILD_OPS=0 install --no-build-isolation "$source" # its build looks for the image's torch and bridge
fi
echo "Done. To check the card, run: gaudi-spec doctor"
