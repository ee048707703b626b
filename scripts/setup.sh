#!/usr/bin/env bash
# setup.sh VENV PIP_ARGUMENT...: make the environment VENV, or reuse it, and install the arguments into it.
# A torch that is already there is kept, since Gaudi images ship their own. Otherwise a CPU build is taken.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=$1
shift
python=${PYTHON:-python3}
cpu_torch=2.13.0

stamp=$venv/.installed-$({ echo "$@"; cat pyproject.toml requirements.txt tests/requirements-*.txt; } | cksum | cut -d' ' -f1)
[ -e "$stamp" ] && exit 0

torch_site() {
    "$1" -c 'import importlib.metadata as m; print(m.distribution("torch").locate_file(""))' 2>/dev/null
}
pip_install() {
    "$venv/bin/python" -m pip install --disable-pip-version-check --quiet "$@"
}

echo "Setting up $venv. The first time takes a few minutes." >&2
if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    "$python" -m venv "$venv" || {
        echo "Cannot make $venv. Install Python 3.10 or later with its venv module (Debian: python3-venv)." >&2
        exit 1
    }
fi

if ! torch_site "$venv/bin/python" >/dev/null; then
    if theirs=$(torch_site "$python"); then
        # Not --system-site-packages, which misses a torch that is itself in a virtual environment.
        "$venv/bin/python" - "$theirs" <<'PYTHON'
import pathlib, sys, sysconfig
pathlib.Path(sysconfig.get_path("purelib"), "preinstalled.pth").write_text(f"import site; site.addsitedir({sys.argv[1]!r})\n")
PYTHON
    elif [ "$(uname -s)" = Linux ]; then
        # PyPI's Linux build brings gigabytes of CUDA. pip's own sources come first, for machines behind a mirror.
        pip_install "torch==$cpu_torch+cpu" 2>/dev/null ||
            pip_install --extra-index-url https://download.pytorch.org/whl/cpu "torch==$cpu_torch+cpu"
    else
        pip_install torch
    fi
fi

# With its version pinned, a package that wants another torch fails to install instead of replacing it.
"$venv/bin/python" -c 'import importlib.metadata as m; print("torch===" + m.version("torch"))' >"$venv/torch.txt"
pip_install --constraint "$venv/torch.txt" "$@"
touch "$stamp"
