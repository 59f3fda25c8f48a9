#!/bin/sh
# Usage: get-llhttp.sh DEPS_FOLDER [--unpack]
# Puts llhttp 9 or later in the folder's include/ and lib/: older ones accept requests that can be
# smuggled past a proxy. It links to the system's if that is new enough. Otherwise, or if told to,
# it unpacks the static library of Debian 13 or Ubuntu 26.04, which needs nothing of those releases.
set -eu
mkdir -p "$1/include" "$1/lib"
deps=$(cd "$1" && pwd)
unpack=${2:-}
[ -z "$unpack" ] || [ ! -L "$deps/include/llhttp.h" ] || rm "$deps/include/llhttp.h" "$deps"/lib/libllhttp.*
[ ! -e "$deps/include/llhttp.h" ] || exit 0

give_up() {
    echo "llhttp 9 or later is missing, and $1." >&2
    echo "Install it (https://github.com/nodejs/llhttp) so that pkg-config finds libllhttp, or put" >&2
    echo "llhttp.h in $deps/include and libllhttp.a in $deps/lib. Then run make again." >&2
    exit 1
}

if [ -z "$unpack" ] && pkg-config --atleast-version=9 libllhttp 2>/dev/null; then
    ln -sf "$(pkg-config --variable=libdir libllhttp)"/libllhttp.* "$deps/lib/"
    ln -sf "$(pkg-config --variable=includedir libllhttp)/llhttp.h" "$deps/include/"
    exit 0
fi

command -v apt-get >/dev/null || give_up "this system has no apt to fetch it with"
if grep -q '^UBUNTU_CODENAME=' /etc/os-release; then suite=resolute; else suite=trixie; fi
echo "Fetching llhttp 9 into $deps"
"$(dirname "$0")/unpack-packages.sh" "$deps" --from $suite libllhttp-dev ||
    give_up "the package of a later release ($suite) could not be fetched"
