#!/bin/sh
# Usage: check-cuda.sh LINKS_FOLDER DEPS_FOLDER "TOOLKIT_FOLDER..." "ARCH..." NVCC [FLAG]...
# Stops the build with one sentence, rather than pages of compiler errors, if CUDA cannot be built.
# Otherwise it links nccl.h into the folder, since its neighbours may be another toolkit's headers,
# and the libraries that workers load, which may be where the loader does not look.
set -eu
links=$1
deps=$2
folders=$3
archs=$4
nvcc=${5:-nvcc}
shift 5
tools=$(dirname "$0")

give_up() {
    echo "$1, or build for the CPU alone with \`make CUDA=0\`." >&2
    exit 1
}

toolkit="install CUDA Toolkit 12.2 or later (https://developer.nvidia.com/cuda-downloads)"
command -v "$nvcc" >/dev/null ||
    give_up "Using the GPU needs $nvcc, which was not found: $toolkit, set CUDA_HOME if you have one"
release=$("$nvcc" --version | sed -n 's/.*release \([0-9]*\.[0-9]*\).*/\1/p')
printf '%s\n' 12.2 "$release" | sort -CV ||
    give_up "$nvcc is from CUDA ${release:-?}, which is too old: $toolkit"

known=$("$nvcc" --list-gpu-code | sed 's/^sm_//' | sort -n)
for arch in $archs; do
    number=${arch%[af]}
    case $number in
    '' | *[!0-9]*) give_up "CUDA_ARCH has \"$arch\", which is no card: give numbers, as in \"80 90\"" ;;
    esac
    [ "$number" -ge 70 ] ||
        give_up "sm_$arch is older than sm_70, the oldest supported: name other cards in CUDA_ARCH"
    ! echo "$known" | grep -qx "$number" || continue
    if [ "$number" -lt "$(echo "$known" | head -n 1)" ]; then way="CUDA 12"; else way="a newer one"; fi
    give_up "CUDA $release cannot compile for sm_$arch: install $way, name other cards in CUDA_ARCH"
done

# Prints the first complaint, if there is one, about the source on standard input.
complaint() {
    output=$("$nvcc" "$@" -E -x cu - 2>&1 >/dev/null) && return
    { echo "$output" | sed -n 's/.*#error[ -]*//p' && echo "${output:-it failed}"; } | head -n 1 |
        sed 's/ The nvcc flag.*//'
}

why=$(complaint "$@" </dev/null)
if [ -n "$why" ] && ! command -v g++ >/dev/null; then
    "$tools/get-packages.sh" cuda "$deps"
    why=$(complaint "$@" </dev/null)
fi
[ -z "$why" ] ||
    give_up "CUDA $release refuses the host's C++ compiler ($why): name another, as in CXX=g++-12"
[ -z "$(echo '#include <cublasLt.h>' | complaint "$@")" ] ||
    give_up "cublasLt.h was not found: install the CUDA Toolkit's libcublas-dev package"

# shellcheck disable=SC2086 # a list of folders
nccl=$("$tools/get-nccl.sh" "$deps" "${release%.*}" $folders)
version=$(awk '$1 == "#define" && $2 ~ /^NCCL_(MAJOR|MINOR)$/ { print $3 }' "$nccl/include/nccl.h" |
    paste -sd .)
printf '%s\n' 2.17 "$version" | sort -CV ||
    give_up "The NCCL in $nccl is ${version:-?}, which is too old: set NCCL_HOME to 2.17 or later"

link_first() {
    name=$1
    shift
    for prefix in "$@"; do
        for file in "$prefix/lib64/$name" "$prefix/lib/$name"; do
            [ ! -e "$file" ] || { ln -s "$file" "$links/" && return; }
        done
    done
}

rm -rf "$links"
mkdir -p "$links"
ln -s "$nccl/include/nccl.h" "$links/"
link_first libnccl.so.2 "$nccl"
# shellcheck disable=SC2086 # a list of folders
link_first "libcublasLt.so.${release%.*}" $folders
