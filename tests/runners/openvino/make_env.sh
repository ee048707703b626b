#!/usr/bin/env bash
# Make .venv-openvino, where the tests marked `openvino_env` run. Needs .venv.
#
# optimum-intel holds transformers and huggingface_hub back, so it cannot go into .venv. The large packages that
# both agree on are linked from there, by name: some of the others, such as datasets, fail on the older Hub client.
set -euo pipefail
cd "$(dirname "$0")/../../.."

packages() { "$1/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }

if [ ! -e .venv-openvino/ready ]; then
    .venv/bin/python -m venv --clear --without-pip .venv-openvino
    main=$(packages .venv)
    own=$(packages .venv-openvino)
    shopt -s nullglob
    for name in pip torch torchgen functorch numpy scipy sympy mpmath networkx; do
        for path in "$main/$name" "$main/$name".libs "$main/$name"-*.dist-info; do
            [ ! -e "$path" ] || ln -s "$path" "$own/"
        done
    done
    # Only the few modules that are imported get compiled, on first use, even under PYTHONDONTWRITEBYTECODE.
    echo "import sys; sys.dont_write_bytecode = False" >"$own/bytecode.pth"
    install=(.venv-openvino/bin/python -m pip install --quiet --no-compile)
    "${install[@]}" -r requirements.txt pytest hypothesis openvino nncf "optimum~=2.3.0" requests setuptools \
        "transformers<5.6" "huggingface_hub<1.22"
    # Its dependencies are those above, and two that exporting a language model does without: openvino-tokenizers,
    # and torchvision, which would replace torch.
    "${install[@]}" --no-deps "optimum-intel~=2.2.0"
    touch .venv-openvino/ready
fi
