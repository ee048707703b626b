#!/usr/bin/env bash
# linked_env.sh FOLDER: a new environment that holds pip and .venv's largest packages, as links, and nothing else.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

packages() { "$1/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }

"$root/.venv/bin/python" -m venv --clear --without-pip "$1"
main=$(packages "$root/.venv")
own=$(packages "$1")
shopt -s nullglob
for name in pip torch torchgen functorch numpy sympy mpmath networkx "${@:2}"; do
    for path in "$main/$name" "$main/$name".libs "$main/$name"-*.dist-info; do
        [ ! -e "$path" ] || ln -s "$path" "$own/"
    done
done
# Only the few modules that are imported get compiled, on first use, even under PYTHONDONTWRITEBYTECODE.
echo "import sys; sys.dont_write_bytecode = False" >"$own/bytecode.pth"
