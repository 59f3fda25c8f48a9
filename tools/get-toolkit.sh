#!/bin/sh
# Usage: get-toolkit.sh VERSION FOLDER
# Puts a CUDA toolkit's compiler, runtime and headers in the folder, from conda-forge.
set -eu
version=$1
folder=$(realpath -m "$2")
[ ! -e "$folder/complete" ] || exit 0

if ! command -v micromamba >/dev/null; then
    echo "Fetching CUDA $version needs micromamba; install it and run make again." >&2
    exit 1
fi
echo "Fetching CUDA $version into $folder"
rm -rf "$folder"
micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
    "cuda-version=$version" cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static libcublas-dev >/dev/null
touch "$folder/complete"
