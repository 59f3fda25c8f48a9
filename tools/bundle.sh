#!/bin/sh
# Usage: bundle.sh PROGRAM COPY
# Copies a program, and puts the shared libraries that it needs in lib/ beside the copy, where its
# rpath looks. The C runtime, libcurl and OpenSSL are left to the system that will run it, whose
# certificates and security updates they should follow, unless this one lacks them too.
set -eu
program=$1
copy=$2
lib=$(dirname "$copy")/lib
mkdir -p "$lib"

system_lacks() {
    ! PATH=$PATH:/sbin ldconfig -p | grep -qF "$1 "
}

bundle_needs() {
    for name in $(objdump -p "$1" | awk '$1 == "NEEDED" { print $2 }'); do
        [ ! -e "$lib/$name" ] || continue
        case $name in
        ld-linux* | libc.* | libm.* | libdl.* | librt.* | libpthread.* | libanl.*) continue ;;
        libresolv.* | libgcc_s.* | libstdc++.*) continue ;;
        libcurl.* | libcrypto.* | libssl.*) system_lacks "$name" || continue ;;
        esac
        path=$(ldd "$program" | sed -n "s/^\t$name => \(.*\) (0x.*/\1/p")
        cp "$path" "$lib/$name"
        (bundle_needs "$path")
    done
}

# Programs that share the folder may be bundled at the same time.
exec 9<"$lib"
flock 9
bundle_needs "$program"
strip --strip-debug -o "$copy" "$program"
