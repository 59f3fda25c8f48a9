#!/bin/sh
# Usage: get-packages.sh build|cuda|test|python|browser|network|lint|fuzz|clang|aarch64 DEPS_FOLDER
# Looks for each thing that the group needs. Installs the missing ones with apt, as root or through
# sudo. Failing that it unpacks libraries into the folder, and says which programs to install.
set -eu
group=$1
deps=$2
compiler=${CC:-cc}
compiler=${compiler%% *}
missing=

need_command() {
    command -v "$1" >/dev/null || missing="$missing $2"
}

need_header() {
    # shellcheck disable=SC2086 # CC may hold flags
    printf '#define PCRE2_CODE_UNIT_WIDTH 8\n#include <%s>\n' "$1" |
        ${CC:-cc} -isystem "$deps/include" -E -x c - >/dev/null 2>&1 || missing="$missing $2"
}

look() {
    missing=
    case $group in
    build)
        need_command "$compiler" gcc
        need_command ar binutils
        need_header stdio.h libc6-dev
        need_header uv.h libuv1-dev
        need_header cjson/cJSON.h libcjson-dev
        need_header pcre2.h libpcre2-dev
        need_header utf8proc.h libutf8proc-dev
        need_header curl/curl.h libcurl4-openssl-dev
        need_header openssl/core_names.h libssl-dev
        ;;
    cuda)
        need_command g++ g++
        ;;
    test)
        need_header criterion/criterion.h libcriterion-dev
        ;;
    python)
        python3 -c 'import ensurepip' 2>/dev/null ||
            { command -v python3 && ls "$deps"/share/pip-*.whl; } >/dev/null 2>&1 ||
            missing="$missing python3-venv"
        ;;
    network)
        need_command ip iproute2
        need_command nft nftables
        ;;
    browser)
        command -v chromium >/dev/null ||
            need_command chromium-headless-shell chromium-headless-shell
        ;;
    lint)
        need_command clang-format clang-format
        need_command clang-tidy clang-tidy
        need_command shellcheck shellcheck
        ;;
    clang)
        need_command clang clang
        ;;
    aarch64)
        need_command aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu
        [ -e /usr/aarch64-linux-gnu/include/stdio.h ] || missing="$missing libc6-dev-arm64-cross"
        ;;
    fuzz)
        need_command clang clang
        need_command python3 python3
        printf 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
            clang -fsanitize=fuzzer,address -x c -o "$deps/fuzzer-check" - 2>/dev/null ||
            missing="$missing libclang-rt-dev"
        ;;
    *)
        echo "get-packages.sh: there is no group called $group" >&2
        exit 2
        ;;
    esac
}

give_up() {
    echo "Some packages are missing, and $1. On Debian or Ubuntu, run this as root:" >&2
    echo "    apt-get update && apt-get install$missing" >&2
    echo "Elsewhere, install their equivalents. Then run make again." >&2
    exit 1
}

install_missing() {
    # The hub and PyPI are reached over HTTPS.
    [ -e /usr/sbin/update-ca-certificates ] || missing="$missing ca-certificates"
    echo "Installing$missing"
    set -- "$@" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120
    # One unreachable source fails the update, though the others may hold all that is needed.
    "$@" update || echo "apt could not update every source; trying with what it has" >&2
    # shellcheck disable=SC2086 # a list of names
    "$@" install --yes --no-install-recommends $missing >"$deps/apt.log" ||
        give_up "apt could not install them (see $deps/apt.log)"
}

unpack_missing() {
    for name in $missing; do
        case $name in
        libc6-dev | libclang*) give_up "installing them needs root" ;;
        lib*-dev) set -- "$@" "$name" ;;
        python3-venv)
            command -v python3 >/dev/null || give_up "installing them needs root"
            # Ubuntu 22.04's own pip needs distutils, which may be missing as well.
            ! grep -qx UBUNTU_CODENAME=jammy /etc/os-release || set -- --from noble
            set -- "$@" python3-pip-whl
            ;;
        *) give_up "installing them needs root" ;;
        esac
    done
    echo "Unpacking$missing into $deps"
    "$(dirname "$0")/unpack-packages.sh" "$deps" "$@" || give_up "they could not be fetched"
}

get_missing() {
    command -v apt-get >/dev/null || give_up "this system has no apt"
    if [ "$(id -u)" -eq 0 ]; then
        install_missing
    elif command -v sudo >/dev/null && sudo true; then
        install_missing sudo
    else
        unpack_missing
    fi
}

# make may ask for several groups at once, and apt serves one.
mkdir -p "$deps"
exec 9>"$deps/lock"
flock 9

# Only the default compiler is ours to install, and a bad one would make every header seem missing.
if [ "$group" = build ] && { [ "$compiler" != cc ] || command -v cc >/dev/null; }; then
    # shellcheck disable=SC2086 # CC may hold flags
    "$(dirname "$0")/check-compiler.sh" ${CC:-cc}
fi

look
if [ -n "$missing" ]; then
    get_missing
    look
    [ -z "$missing" ] || give_up "they are still not found after installing them"
fi
[ "$group" != build ] || "$(dirname "$0")/get-llhttp.sh" "$deps"
