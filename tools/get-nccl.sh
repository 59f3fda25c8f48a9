#!/bin/sh
# Usage: get-nccl.sh DEPS_FOLDER CUDA_MAJOR [PREFIX]...
# Prints the prefix that holds NCCL: NCCL_HOME, one of those given, or a usual place. Failing those
# it installs NVIDIA's wheel, whose checksum is pinned, into the folder.
set -eu
major=$2
venv=$(realpath -m "$1/nccl-cu$major")
shift 2
wheel=site-packages/nvidia/nccl

give_up() {
    echo "$1, or build for the CPU alone with \`make CUDA=0\`." >&2
    exit 1
}

take_first() {
    for prefix in "$@"; do
        if [ -n "$prefix" ] && [ -e "$prefix/include/nccl.h" ]; then
            realpath "$prefix"
            exit 0
        fi
    done
}

if [ -n "${NCCL_HOME:-}" ]; then
    take_first "$NCCL_HOME"
    give_up "NCCL_HOME is $NCCL_HOME, which has no include/nccl.h: correct it, unset it"
fi
take_first "$@" /usr /usr/local /usr/local/nccl "${CONDA_PREFIX:-}" "$venv"/lib/python3*/$wheel
# PyTorch brings one.
take_first "$(python3 -c 'import nvidia.nccl; print(list(nvidia.nccl.__path__)[0])' 2>/dev/null || :)"

pinned=$(dirname "$0")/nccl-cu$major.txt
if [ -e "$pinned" ]; then
    echo "Fetching NCCL into $venv" >&2
    "${MAKE:-make}" --no-print-directory "$venv/bin/pip" VENV="$venv" >&2 &&
        "$venv/bin/pip" install --quiet --retries 1 --no-deps --requirement "$pinned" >&2 &&
        take_first "$venv"/lib/python3*/$wheel
fi
give_up "NCCL was not found and could not be fetched: install NVIDIA's libnccl-dev, set NCCL_HOME"
