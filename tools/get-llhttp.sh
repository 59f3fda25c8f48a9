#!/bin/sh
# Usage: get-llhttp.sh DEPS_FOLDER
# Puts llhttp 9 or later in the folder's include/ and lib/: older ones accept requests that can be
# smuggled past a proxy. It links to the system's if that is new enough. Debian 12's is not, so
# there it unpacks Debian 13's. apt checks the signatures, and the system's apt state is not touched.
set -eu
mkdir -p "$1/include" "$1/lib"
deps=$(cd "$1" && pwd)
[ ! -e "$deps/include/llhttp.h" ] || exit 0

give_up() {
    echo "llhttp 9 or later is missing, and $1." >&2
    echo "Install it (https://github.com/nodejs/llhttp) so that pkg-config finds libllhttp, or put" >&2
    echo "llhttp.h in $deps/include and libllhttp.a in $deps/lib. Then run make again." >&2
    exit 1
}

if pkg-config --atleast-version=9 libllhttp 2>/dev/null; then
    ln -sf "$(pkg-config --variable=libdir libllhttp)"/libllhttp.* "$deps/lib/"
    ln -sf "$(pkg-config --variable=includedir libllhttp)/llhttp.h" "$deps/include/"
    exit 0
fi

# shellcheck disable=SC2016 # apt expands these
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' 2>/dev/null |
    awk '$2 ~ /^(bookworm|trixie|stable|oldstable)$/ && $1 ~ /debian/ { print $1; exit }')
[ -n "$mirror" ] || give_up "this system has no Debian mirror to fetch it from"

echo "Fetching llhttp 9 into $deps"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir -p lists/partial cache/archives/partial none
: >status
# apt downloads as its own user when root runs it.
chmod 755 .
[ "$(id -u)" -ne 0 ] || chown _apt . lists/partial
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >list
set -- -qq -o Dir::Etc::sourcelist="$scratch/list" -o Dir::Etc::sourceparts="$scratch/none" \
    -o Dir::State::lists="$scratch/lists" -o Dir::State::status="$scratch/status" \
    -o Dir::Cache="$scratch/cache"
{ apt-get "$@" update && apt-get "$@" download libllhttp-dev; } ||
    give_up "Debian 13's package could not be fetched"
dpkg -x libllhttp-dev_*.deb unpacked
cp unpacked/usr/lib/*/libllhttp.a "$deps/lib/"
cp unpacked/usr/include/llhttp.h "$deps/include/"
