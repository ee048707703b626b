#!/usr/bin/env bash
# Lint, types and all the tests. It installs what it needs into four environments, since their packages conflict:
#   .venv            transformers 5
#   .venv-gaudi      transformers 4.55 with optimum-habana and DeepSpeed
#   .venv-openvino   optimum-intel
#   .venv-speculators  speculators, the oracle for trained drafters
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export DS_ACCELERATOR=cpu DS_BUILD_OPS=0 PIP_NO_COMPILE=0
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
export GAUDI_SPEC_CACHE=$logs/cache # the kernels are then compiled once for all
report=(--durations=5 -rfEs)        # failures, errors, and each skip with its reason

# Run two functions at once, one for each of two cores, and fail if either does.
side_by_side() {
    local status=0
    ("$2") >"$logs/$2" 2>&1 &
    local second=$!
    ("$1") 2>&1 &
    wait $! || status=1
    wait "$second" || status=1
    cat "$logs/$2"
    return "$status"
}

install_main() {
    scripts/setup.sh .venv -e ".[dev,bench,serve,demo]"
}

install_gaudi() {
    scripts/setup.sh .venv-gaudi -r requirements.txt -r tests/requirements-gaudi.txt
}

test_main() {
    .venv/bin/ruff check .
    .venv/bin/ruff format --check .
    .venv/bin/lint-imports
    .venv/bin/mypy
    .venv/bin/python -m pytest -q "${report[@]}"
    tests/check_wheel.sh
}

test_others() {
    .venv-gaudi/bin/python -m pytest -q "${report[@]}" -p no:cacheprovider
    .venv-gaudi/bin/python -m pytest -v "${report[@]}" -p no:cacheprovider --card
    .venv/bin/python -m pytest -v "${report[@]}" -p no:cacheprovider --card
    tests/runners/openvino/make_env.sh
    .venv-openvino/bin/python -m pytest -q "${report[@]}" -p no:cacheprovider tests/runners/openvino
    tests/drafters/make_env.sh
    .venv-speculators/bin/python -m pytest -q "${report[@]}" -p no:cacheprovider tests/drafters
    tests/models/make_oracles.sh
    ORACLES=.venv-oracles .venv/bin/python -m pytest -q "${report[@]}" -p no:cacheprovider -m oracles tests/models
}

side_by_side install_main install_gaudi
side_by_side test_main test_others
