#!/bin/sh
# Usage: matrix.sh --list | FOLDER [ROW]...
# Builds both programs, with warnings as errors, for each row or for those named. The rows share the
# cards out, so that each is compiled once; with CARDS=all each toolkit takes every card that it can.
set -eu
rows="cpu aarch64 cuda-12.2 cuda-12.9 cuda-13.0"
[ "$1" != --list ] || exec echo "$rows"
folder=$1
shift
deps=${DEPS:-build/deps}
tools=$(dirname "$0")

build() {
    "${MAKE:-make}" all BUILD="$folder/$row" DEPS="$deps" WERROR=1 "$@"
}

# Usage: with_toolkit OWN_CARDS OTHER_CARDS [VARIABLE=VALUE]...
with_toolkit() {
    cards=$1
    [ "${CARDS:-}" != all ] || cards="$1 $2"
    shift 2
    "$tools/get-toolkit.sh" "${row#cuda-}" "$deps/$row"
    build CUDA=1 CUDA_HOME="$(realpath "$deps/$row")" CUDA_ARCH="$cards" "$@"
}

cross_build() {
    "$tools/get-packages.sh" aarch64 "$deps"
    cross=$deps/aarch64
    [ -e "$cross/build.ok" ] || APT_ARCHITECTURE=arm64 "${MAKE:-make}" deps DEPS="$cross"
    build CUDA=0 CC=aarch64-linux-gnu-gcc AR=aarch64-linux-gnu-ar DEPS="$cross"
}

# shellcheck disable=SC2086 # a list of names
[ $# -gt 0 ] || set -- $rows
for row in "$@"; do
    echo "== $row"
    case $row in
    cpu) build CUDA=0 ;;
    aarch64) cross_build ;;
    cuda-12.2) with_toolkit "70 86 90" "75 80 89" ;;
    cuda-12.9) with_toolkit "80 89 100" "70 75 86 90 120" ;;
    cuda-13.0)
        "$tools/get-packages.sh" clang "$deps"
        with_toolkit "75 120" "80 86 89 90 100" CC=clang CXX=clang++
        ;;
    *) echo "The matrix has no row $row; it has $rows." >&2 && exit 2 ;;
    esac
done
echo "Built: $*"
