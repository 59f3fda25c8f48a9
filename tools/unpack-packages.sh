#!/bin/sh
# Usage: unpack-packages.sh DEPS_FOLDER [--from SUITE] PACKAGE...
# Unpacks development packages and their libraries into the folder's include/, lib/ and share/,
# without root. They come from this system's own mirror, from another suite of it if one is named.
# apt checks the signatures, and the system's apt state is not touched.
# APT_ARCHITECTURE names another processor's.
set -eu
mkdir -p "$1/include" "$1/lib" "$1/share"
deps=$(cd "$1" && pwd)
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir -p lists/partial cache/archives/partial none
: >status
# apt downloads as its own user when root runs it.
chmod 755 .
[ "$(id -u)" -ne 0 ] || chown _apt . lists/partial

# shellcheck source=/dev/null
. /etc/os-release
case "$ID ${ID_LIKE:-}" in
*ubuntu*) vendor=ubuntu own=${UBUNTU_CODENAME:-} components="main universe" ;;
*) vendor=debian own=${VERSION_CODENAME:-} components=main ;;
esac
suite=$own
if [ "$1" = --from ]; then
    suite=$2
    shift 2
fi

# shellcheck disable=SC2016 # apt expands these
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' |
    awk -v own="$own" -v vendor="$vendor" \
        '($2 == own || $2 ~ /^(old)?stable$/) && $3 == "main" && $1 ~ vendor { print $1; exit }')
[ -n "$mirror" ] || { echo "apt's sources name no mirror of $vendor $own" >&2 && exit 1; }
keyring=/usr/share/keyrings/$vendor-archive-keyring.gpg
echo "deb [signed-by=$keyring] $mirror $suite $components" >list
# Ubuntu's security fixes never reach the suite itself.
[ $vendor != ubuntu ] || [ "$suite" != "$own" ] ||
    echo "deb [signed-by=$keyring] $mirror $suite-updates $components" >>list
architecture=${APT_ARCHITECTURE:-$(dpkg --print-architecture)}

apt_alone() {
    program=$1
    shift
    "$program" -qq -o Dir::Etc::sourcelist="$scratch/list" -o Dir::Etc::sourceparts="$scratch/none" \
        -o Dir::State::lists="$scratch/lists" -o Dir::State::status="$scratch/status" \
        -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" \
        -o Dir::Cache="$scratch/cache" "$@"
}

needs() {
    apt_alone apt-cache depends --important "$@" |
        awk '$2 ~ /^z?lib/ && $2 !~ /-dev$|^lib(c[6-]|gcc|stdc)/ { print $2 }' | sort -u
}

# The shared libraries that the packages need and this machine lacks. The small ones are taken
# even if it has them, so that the folder serves another machine.
libraries() {
    found=" "
    while [ $# -gt 0 ]; do
        names=$(needs "$@")
        set --
        for name in $names; do
            case $found in *" $name "*) continue ;; esac
            case $name in
            libuv1* | libcjson* | libutf8proc* | libpcre2-8*) ;;
            *) ! dpkg -s "$name:$architecture" 2>/dev/null | grep -q 'ok installed' || continue ;;
            esac
            found="$found$name "
            set -- "$@" "$name"
        done
    done
    echo "$found"
}

apt_alone apt-get update
# shellcheck disable=SC2046 # a list of names
apt_alone apt-get download "$@" $([ "$suite" != "$own" ] || libraries "$@")
for package in *.deb; do
    dpkg -x "$package" root
done

for folder in root/usr/include root/usr/include/*-linux-gnu*; do
    [ ! -d "$folder" ] || cp -R "$folder/." "$deps/include/"
done
[ ! -d root/usr/share/python-wheels ] || cp root/usr/share/python-wheels/* "$deps/share/"
[ ! -e root/usr/bin/promtool ] || install -D root/usr/bin/promtool "$deps/bin/promtool"
for file in root/usr/share/doc/lib*/copyright; do
    [ ! -e "$file" ] || cp "$file" "$deps/share/$(basename "${file%/*}").copyright"
done
for file in root/usr/lib/*-linux-gnu*/lib* root/lib/*-linux-gnu*/lib*; do
    name=${file##*/}
    case $name in
    libllhttp.a) cp "$file" "$deps/lib/" ;;
    libllhttp.*) ;;
    *.so.*) cp -P "$file" "$deps/lib/" ;;
    *.so)
        # A linker script finds the library whether it was unpacked here or is the system's.
        soname=$(readlink "$file" | sed 's|.*/||; s|\(\.so\.[0-9]*\).*|\1|')
        [ -z "$soname" ] || echo "INPUT(-l:$soname)" >"$deps/lib/$name"
        ;;
    esac
done
