#!/usr/bin/env bash
# Shard the target over several machines. Run it on each, with that machine's place in the hostfile, counted from 0:
#   HOSTFILE=hostfile NODE_RANK=0 scripts/run_nodes.sh --model_name_or_path TARGET --assistant_model ASSISTANT
# It does not use DeepSpeed's ssh launch, which passes the arguments through a shell and the token on a command line.
set -euo pipefail
NODE_RANK=${NODE_RANK:-${SLURM_NODEID:-}}
# shellcheck source=scripts/launch_common.sh
source "$(dirname "${BASH_SOURCE[0]}")/launch_common.sh"

[[ -f ${HOSTFILE:-} ]] || fail "Set HOSTFILE to a file like ds_configs/hostfile.example."
mapfile -t hosts < <(awk '$1 !~ /^#/ && $2 ~ /^slots=/ { print $1 }' "$HOSTFILE")
((${#hosts[@]})) || fail "$HOSTFILE lists no machine. Each line is like 'name slots=8'."
if [[ ! $NODE_RANK =~ ^(0|[1-9][0-9]*)$ ]] || ((NODE_RANK >= ${#hosts[@]})); then
    fail "Set NODE_RANK to this machine's place in $HOSTFILE, from 0 to $((${#hosts[@]} - 1))."
fi
need_deepspeed
exec deepspeed --hostfile "$HOSTFILE" --no_ssh --node_rank "$NODE_RANK" --master_addr "${MASTER_ADDR:-${hosts[0]}}" \
    --master_port "${MASTER_PORT:-29500}" --no_local_rank "${program[@]}" "$@"
