#!/bin/sh
# Usage: check-includes.sh "FOLDER ALLOWED..."... -- FILE...
# Checks that each folder includes only the folders that its rule lists, that CUDA stays inside
# kernels/cuda, and that the scheduler has no socket, clock or thread in it.
set -eu
rules=
while [ "$1" != -- ]; do
    rules="$rules$1,"
    shift
done
shift
[ $# -gt 0 ] || exit 0

awk -v rules="$rules" '
function refuse(why) {
    printf "%s:%d: %s: %s\n", FILENAME, FNR, header, why
    failed = 1
}
BEGIN {
    split(rules, rule, ",")
    for (i in rule) {
        split(rule[i], names, " ")
        uses[names[1]] = rule[i]
    }
}
/^[ \t]*#[ \t]*include[ \t]*["<]/ {
    split($0, parts, /["<>]/)
    header = parts[2]
    folder = FILENAME; sub(/\/.*/, "", folder)
    target = header; sub(/\/.*/, "", target)
    ours = $0 ~ /include[ \t]*"/ || target in uses
    if (ours && (header !~ /\// || header ~ /\.\.?\//))
        refuse("write the path from the root of the project")
    else if (!(folder in uses))
        next
    else if (ours && !index(" " uses[folder] " ", " " target " ") &&
             !(FILENAME == "server/main.c" && target == "engine"))
        refuse(folder "/ may include only from: " uses[folder])
    else if (FILENAME !~ /^kernels\/cuda\// && header ~ /^(cuda|cublas|nccl)|\.cuh$/)
        refuse("CUDA stays inside kernels/cuda/")
    else if (folder == "scheduler" &&
             header ~ /^(uv|pthread|threads|time|unistd|poll|sys\/(socket|time|epoll)|base\/clock)\.h$/)
        refuse("the scheduler has no socket, clock or thread")
}
END { exit failed }
' "$@"
