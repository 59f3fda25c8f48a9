#!/bin/sh
# Usage: check-compiler.sh CC...
# Stops the build with one sentence if the C compiler is not one that the sources are written for.
set -eu
command -v "$1" >/dev/null ||
    { echo "The C compiler $1 was not found: install it, or name another in CC." >&2 && exit 1; }
echo '#if defined __linux__ && (__clang_major__ >= 14 || (!defined __clang__ && __GNUC__ >= 11))
supported
#endif' | "$@" -E -x c - 2>/dev/null | grep -qx supported && exit
echo "$1 is not gcc 11 or later, or clang 14 or later, for Linux: install one, and name it in CC." >&2
exit 1
