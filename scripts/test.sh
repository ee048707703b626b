#!/usr/bin/env bash
# Lint, types and all the tests. It installs what it needs into four environments, since their packages conflict:
#   .venv            transformers 5
#   .venv-gaudi      transformers 4.55 with optimum-habana and DeepSpeed
#   .venv-openvino   optimum-intel
#   .venv-speculators  speculators, the oracle for trained drafters
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export DS_ACCELERATOR=cpu DS_BUILD_OPS=0
# pip compiles nothing, and Python keeps what it compiles: without bytecode, each import of torch takes thrice as long.
export PIP_NO_COMPILE=0
unset PYTHONDONTWRITEBYTECODE
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
export GAUDI_SPEC_CACHE=$logs/cache # the kernels are then compiled once for all

# Run these functions on two cores, each taking the next when it is free, and fail if any does.
two_at_a_time() {
    lane "$@" &
    lane "$@" &
    wait
    [ ! -e "$logs/failed" ] || { echo "Failed: $(xargs <"$logs/failed")" && exit 1; }
}

lane() {
    local job start
    for job; do
        mkdir "$logs/$job" 2>/dev/null || continue # the other lane has it
        start=$SECONDS
        ("$job") >"$logs/$job/output" 2>&1 &
        wait $! || echo "$job" >>"$logs/failed"
        printf '=== %s: %d s\n%s\n' "$job" $((SECONDS - start)) "$(cat "$logs/$job/output")"
    done
}

# pytest_in VENV ARGUMENT...: it reports failures, errors, and each skip with its reason.
pytest_in() { "$1/bin/python" -m pytest -q --durations=8 -rfEs -p no:cacheprovider "${@:2}"; }

install_main() { scripts/setup.sh .venv -e ".[dev,bench,serve,demo]"; }
install_gaudi() { scripts/setup.sh .venv-gaudi -r requirements.txt -r tests/requirements-gaudi.txt; }

runners() { pytest_in .venv tests/runners; }
front_ends() { pytest_in .venv tests/cli tests/web; }
the_rest() { pytest_in .venv --ignore tests/runners --ignore tests/cli --ignore tests/web; }
card() { pytest_in .venv --card; }
gaudi_env() { pytest_in .venv-gaudi; }
gaudi_env_card() { pytest_in .venv-gaudi --card; }

openvino() {
    tests/runners/openvino/make_env.sh
    pytest_in .venv-openvino tests/runners/openvino
}

speculators() {
    tests/drafters/make_env.sh
    pytest_in .venv-speculators tests/drafters
}

oracles() {
    tests/models/make_oracles.sh
    ORACLES=.venv-oracles pytest_in .venv -m oracles tests/models
}

# One job, since a build leaves a copy of the source in the checkout for a moment.
lint_and_wheel() {
    .venv/bin/ruff check .
    .venv/bin/ruff format --check .
    .venv/bin/lint-imports
    .venv/bin/mypy
    tests/check_wheel.sh
}

two_at_a_time install_main install_gaudi
# The longest come first, so that both cores end together.
two_at_a_time runners gaudi_env the_rest gaudi_env_card front_ends card lint_and_wheel openvino oracles speculators
