#!/bin/sh
# Usage: matrix.sh --list | FOLDER [ROW]...
# Builds both programs, with warnings as errors, for each row or for those named. Toolkits come from
# conda-forge through micromamba, and other compilers from apt. ARCH overrides a row's cards.
set -eu
rows="cuda-12.2 cuda-12.9 cuda-13.0 clang cpu aarch64"
[ "$1" != --list ] || exec echo "$rows"
folder=$1
shift
deps=${DEPS:-build/deps}
tools=$(dirname "$0")

get_toolkit() {
    toolkit=$deps/cuda-$1
    [ ! -e "$toolkit/complete" ] || return 0
    command -v micromamba >/dev/null ||
        { echo "Fetching CUDA $1 needs micromamba; install it and try again." >&2 && exit 1; }
    micromamba create --quiet --yes --prefix "$(realpath -m "$toolkit")" --override-channels \
        --channel conda-forge "cuda-version=$1" cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static \
        libcublas-dev >/dev/null
    touch "$toolkit/complete"
}

build() {
    name=$1
    shift
    "${MAKE:-make}" all BUILD="$folder/$name" DEPS="$deps" WERROR=1 CFLAGS=-O2 NVCCFLAGS=-O3 "$@"
}

with_toolkit() {
    get_toolkit "$1"
    build "cuda-$1" CUDA=1 CUDA_HOME="$(realpath "$toolkit")" CUDA_ARCH="${ARCH:-$2}"
}

cross_build() {
    "$tools/get-packages.sh" aarch64 "$deps"
    cross=$deps/aarch64
    if [ ! -e "$cross/build.ok" ]; then
        export CC=aarch64-linux-gnu-gcc APT_ARCHITECTURE=arm64
        "$tools/unpack-packages.sh" "$cross" libuv1-dev libcjson-dev libpcre2-dev libutf8proc-dev \
            libcurl4-openssl-dev libssl-dev
        "$tools/get-llhttp.sh" "$cross"
        unset CC APT_ARCHITECTURE
    fi
    build aarch64 CUDA=0 CC=aarch64-linux-gnu-gcc AR=aarch64-linux-gnu-ar DEPS="$cross"
}

# shellcheck disable=SC2086 # a list of names
[ $# -gt 0 ] || set -- $rows
for row in "$@"; do
    echo "== $row"
    case $row in
    cuda-12.2) with_toolkit 12.2 "70 75 80 86 89 90" ;;
    cuda-12.9) with_toolkit 12.9 "70 75 80 86 89 90 100 120" ;;
    cuda-13.0) with_toolkit 13.0 "75 80 86 89 90 100 120" ;;
    clang)
        "$tools/get-packages.sh" clang "$deps"
        get_toolkit 13.0
        build clang CC=clang CUDA=1 CUDA_HOME="$(realpath "$toolkit")" CUDA_ARCH="${ARCH:-90}" \
            NVCCFLAGS="-O3 -ccbin clang++"
        ;;
    cpu) build cpu CUDA=0 ;;
    aarch64) cross_build ;;
    *) echo "The matrix has no row $row; it has $rows." >&2 && exit 2 ;;
    esac
done
echo "Built: $*"
