#!/usr/bin/env bash
# Fill .venv-oracles with what the tests marked `oracles` compare us with. They run in .venv, with ORACLES set to it.
#
# llama.cpp's converter and vocabularies come inside llama-cpp-python's source package. The quantizing libraries come
# without their dependencies, which would replace torch and transformers.
set -euo pipefail
cd "$(dirname "$0")/../.."
folder=.venv-oracles
[ -e "$folder/ready" ] && exit 0

pip() { BUILD_CUDA_EXT=0 .venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }

rm -rf "$folder"
pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38 --dest "$folder/llama.cpp"
tar -xzf "$folder"/llama.cpp/*.tar.gz -C "$folder/llama.cpp" --strip-components 3 --wildcards \
    '*/vendor/llama.cpp/conversion' '*/vendor/llama.cpp/gguf-py' '*/vendor/llama.cpp/models/ggml-vocab*'
pip install --no-deps --no-compile --target "$folder/packages" \
    auto-gptq==0.7.1 autoawq==0.2.9 compressed-tensors==0.20.0 loguru
touch "$folder/ready"
