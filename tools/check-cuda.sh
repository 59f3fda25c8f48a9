#!/bin/sh
# Usage: check-cuda.sh NVCC "ARCH..." [INCLUDE_FLAG]...
# Stops the build with one sentence, rather than pages of compiler errors, if CUDA cannot be built.
set -eu
nvcc=$1
archs=$2
shift 2

give_up() {
    echo "$1, or build for the CPU alone with \`make CUDA=0\`." >&2
    exit 1
}

toolkit="Install CUDA Toolkit 12 or later (https://developer.nvidia.com/cuda-downloads)"
command -v "$nvcc" >/dev/null ||
    give_up "Using the GPU needs nvcc, which was not found. $toolkit, set CUDA_HOME if you have one"
major=$("$nvcc" --version | sed -n 's/.*release \([0-9]*\)\..*/\1/p')
[ "${major:-0}" -ge 12 ] || give_up "$nvcc is from CUDA ${major:-?}, which is too old. $toolkit"

for arch in $archs; do
    [ "${arch%[af]}" -ge 70 ] ||
        give_up "sm_$arch is older than sm_70, the oldest supported. Name other cards in CUDA_ARCH"
    "$nvcc" --list-gpu-code | grep -qx "sm_${arch%[af]}" ||
        give_up "$nvcc cannot compile for sm_$arch. Install a newer CUDA Toolkit, set CUDA_ARCH"
done

preprocess() {
    header=$1
    shift
    echo "#include <$header>" | "$nvcc" "$@" -E -x cu - >/dev/null
}
preprocess cuda_runtime.h "$@" ||
    give_up "$nvcc does not work with this host compiler. Install a g++ that it supports"
preprocess cublasLt.h "$@" 2>/dev/null ||
    give_up "cublasLt.h was not found. Install the CUDA Toolkit's libcublas-dev package"
preprocess nccl.h "$@" 2>/dev/null ||
    give_up "nccl.h was not found. Install NVIDIA's libnccl-dev package, set NCCL_HOME"
