#!/usr/bin/env bash
# On a Gaudi instance, such as one of Intel Tiber AI Cloud: run a command in Intel's container, with the project set up.
#   scripts/cloud/instance.sh                    set up, then run the doctor
#   scripts/cloud/instance.sh scripts/run_eight_cards.sh --model_name_or_path TARGET --assistant_model ASSISTANT
# GAUDI_SPEC_TORCH=upstream takes the image with upstream's torch, and GAUDI_IMAGE names any other.
set -euo pipefail

# shellcheck source=scripts/launch_common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch_common.sh"

# The image's Gaudi software must be the driver's, down to the patch release. Each release comes with its own torch.
matching_image() {
    local kind release torch
    case ${GAUDI_SPEC_TORCH:-intel} in
        intel) kind=pytorch-installer ;;
        upstream) kind=pytorch-upstream-installer ;;
        *) fail "GAUDI_SPEC_TORCH must be intel or upstream." ;;
    esac
    [[ $(hl-smi -Q driver_version -f csv,noheader 2>/dev/null) =~ [0-9]+\.[0-9]+\.[0-9]+ ]] ||
        fail "hl-smi gives no driver version. Load the habanalabs driver, or name an image in GAUDI_IMAGE."
    release=${BASH_REMATCH[0]}
    case $release in
        1.20.* | 1.21.*) torch=2.6.0 ;;
        1.23.*) torch=2.9.0 ;;
        1.24.0) torch=2.10.0 ;;
        1.24.1) torch=2.11.0 ;;
        *)
            torch=2.11.0
            echo "${0##*/}: Trying torch $torch for the driver $release. If there is no such image, set GAUDI_IMAGE." >&2
            ;;
    esac
    echo "vault.habana.ai/gaudi-docker/$release/ubuntu24.04/habanalabs/$kind-$torch:latest"
}

command -v docker >/dev/null || fail "docker is not installed. Install it, with Intel's habana container runtime."
runtimes=$(docker info --format '{{json .Runtimes}}') || fail "Cannot use docker. Start it, or join the docker group."
[[ $runtimes == *habana* ]] || fail "docker has no habana runtime. Register it in /etc/docker/daemon.json."
image=${GAUDI_IMAGE:-$(matching_image)}

GAUDI_SPEC_STORAGE=$(cd "$storage" && pwd)
export GAUDI_SPEC_STORAGE HABANA_VISIBLE_DEVICES=${HABANA_VISIBLE_DEVICES:-all} # Slurm names the cards that it gave

# hccl needs the host's network and shared memory. The folders keep their paths, so arguments can name files in them.
options=(
    --rm --init --interactive --runtime=habana --cap-add=sys_nice --net=host --ipc=host
    --volume "$project:$project" --volume "$GAUDI_SPEC_STORAGE:$GAUDI_SPEC_STORAGE"
    --env OMPI_MCA_btl_vader_single_copy_mechanism=none
)
[[ $GAUDI_SPEC_RECIPES ]] && options+=(--volume "$GAUDI_SPEC_RECIPES:$GAUDI_SPEC_RECIPES")
[[ -t 0 && -t 1 ]] && options+=(--tty)
# By name only, so that the token is on no command line.
for name in $(compgen -e); do
    case $name in
        HF_TOKEN | HF_HUB_* | HF_ENDPOINT | GAUDI_SPEC_* | HABANA_VISIBLE_* | PT_HPU_* | QUANT_CONFIG | *_SOCKET_IFNAME | \
            CARDS | HOSTFILE | NODE_RANK | MASTER_* | SLURM_NODEID | SLURM_JOB_ID | *_proxy | *_PROXY)
            options+=(--env "$name")
            ;;
    esac
done
exec docker run "${options[@]}" "$image" "$project/scripts/cloud/entry.sh" "$@"
