#!/usr/bin/env bash
# Make .venv-openvino, where the tests marked `openvino_env` run. Needs .venv.
#
# optimum-intel holds transformers and huggingface_hub back, so it cannot go into .venv. The large packages that
# both agree on are linked from there, by name: some of the others, such as datasets, fail on the older Hub client.
set -euo pipefail
cd "$(dirname "$0")/../../.."

if [ ! -e .venv-openvino/ready ]; then
    tests/support/linked_env.sh .venv-openvino scipy
    install=(.venv-openvino/bin/python -m pip install --quiet --no-compile)
    "${install[@]}" -r requirements.txt pytest hypothesis openvino nncf "optimum~=2.3.0" requests setuptools \
        "transformers<5.6" "huggingface_hub<1.22"
    # Its dependencies are those above, and two that exporting a language model does without: openvino-tokenizers,
    # and torchvision, which would replace torch.
    "${install[@]}" --no-deps "optimum-intel~=2.2.0"
    touch .venv-openvino/ready
fi
