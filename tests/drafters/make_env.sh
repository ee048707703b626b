#!/usr/bin/env bash
# Make .venv-speculators, where the tests marked `speculators_env` run. Needs .venv, whose packages it sees.
#
# speculators holds transformers back and asks for torchvision, which would replace torch, so it comes without its
# dependencies. Its models need only two that .venv lacks. It also patches transformers, so it gets its own process.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages() { "$1/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }

if [ ! -e .venv-speculators/ready ]; then
    .venv/bin/python -m venv --clear --without-pip .venv-speculators
    packages .venv >"$(packages .venv-speculators)/main.pth"
    .venv-speculators/bin/python -m pip install --quiet --no-compile --no-deps speculators==0.9.0 hs-connectors==0.9.0 loguru
    touch .venv-speculators/ready
fi
