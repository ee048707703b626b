#!/usr/bin/env bash
# Inside a Gaudi container: install the project, then run the command given, or else the doctor.
# GAUDI_SPEC_SETUP holds flags for scripts/setup_gaudi.sh.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

storage=${GAUDI_SPEC_STORAGE:?Set GAUDI_SPEC_STORAGE to a mounted folder that outlives the container.}
export HF_HOME=${HF_HOME:-$storage/huggingface} GAUDI_SPEC_CACHE=${GAUDI_SPEC_CACHE:-$storage/cache}
export PIP_CACHE_DIR=${PIP_CACHE_DIR:-$storage/pip}
unset PIP_NO_CACHE_DIR # the image sets it, and pip obeys it whatever its value
read -ra setup <<<"${GAUDI_SPEC_SETUP:-}"

mkdir -p "$storage"
flock "$storage/setup.lock" scripts/setup_gaudi.sh "${setup[@]}" >&2 # the nodes of a job share these folders
(($#)) || set -- python3 -m gaudi_spec doctor
exec "$@"
