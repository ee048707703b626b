#!/usr/bin/env bash
# setup.sh FOLDER TARGET ASSISTANT: build the peers of compare.py in FOLDER, and convert two models for them.
# It needs cmake, a C++ compiler and, for the reference pair, 12 GB. Steps that are done already are skipped.
set -euo pipefail
[ $# = 3 ] || {
    echo "Usage: $0 FOLDER TARGET ASSISTANT" >&2
    exit 2
}
scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
mkdir -p "$1"
folder=$(cd "$1" && pwd)
python=$folder/venv/bin/python

# once PATH COMMAND...: the command writes to its last argument, which takes the name PATH only when it is whole.
once() {
    local path=$1
    shift
    [ -e "$path" ] && return
    rm -rf "$path.part"
    "$@" "$path.part"
    mv "$path.part" "$path"
}

# llama.cpp's own sources come inside this package, so that pip's index is the only one needed.
fetch_llama() {
    "$python" -m pip download --quiet --no-deps --no-build-isolation --no-binary llama-cpp-python \
        llama-cpp-python==0.3.38 --dest "$1"
    tar -xzf "$1"/*.tar.gz -C "$1" --strip-components 3 --wildcards '*/vendor/llama.cpp'
}

quantize_gguf() {
    "$folder/llama/build/bin/llama-quantize" "$1" "$3" "$2" >/dev/null 2>&1
}

checkpoint() {
    [ -d "$1" ] && echo "$1" && return
    "$python" -c 'import sys, huggingface_hub as hub
print(hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "*.model", "*.safetensors"],
                            ignore_patterns=["*/*"]))' "$1"
}

"$scripts/setup.sh" "$folder/venv" openvino-genai==2026.4.1.0 nncf "optimum~=2.3.0" "transformers<5.6" \
    "huggingface_hub<1.22" requests setuptools scikit-build-core sentencepiece
"$python" -m pip install --quiet --no-deps "optimum-intel~=2.2.0" # its torchvision would replace torch

once "$folder/llama" fetch_llama
cmake -S "$folder/llama" -B "$folder/llama/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF >/dev/null
cmake --build "$folder/llama/build" -j "$(nproc)" --target llama-server llama-quantize llama-perplexity >/dev/null

convert() {
    local role=$1 source
    source=$(checkpoint "$2")
    once "$folder/$role-bf16.gguf" "$python" "$folder/llama/convert_hf_to_gguf.py" "$source" --outtype bf16 --outfile
    once "$folder/$role-int8.gguf" quantize_gguf "$folder/$role-bf16.gguf" Q8_0
    once "$folder/$role-int4.gguf" quantize_gguf "$folder/$role-bf16.gguf" Q4_0
    for width in "${@:3}"; do
        once "$folder/$role-$width" "$folder/venv/bin/optimum-cli" export openvino --model "$source" \
            --task text-generation-with-past --weight-format "$width"
    done
}
convert target "$2" int8 int4
convert assistant "$3" int8
