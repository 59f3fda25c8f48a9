#!/bin/sh
# Usage: man-page.sh PROGRAM LAST_SECTIONS
# Writes a program's manual page from its --help and that of its commands, so that they cannot differ.
set -eu
program=$1
name=${program##*/}

# A line that is indented and has two columns is an entry; Usage and Example lines are kept as is.
to_roff() {
    sed 's/\\/\\e/g; s/-/\\-/g' | awk '
        /^$/ { print ".PP"; next }
        /^(Usage|Examples?): |^      +st(serve|ctl) |^  st(serve|ctl) / { print ".nf\n\\&" $0 "\n.fi"; next }
        /^  [^ ]/ {
            line = substr($0, 3); gap = index(line, "  ")
            print ".TP\n\\fB" (gap ? substr(line, 1, gap - 1) : line) "\\fR"
            if (gap) { line = substr(line, gap); sub(/^ +/, "", line); print "\\&" line }
            next
        }
        { sub(/^ +/, ""); print "\\&" $0 }' | uniq
}

help=$("$program" --help)
echo ".TH $(echo "$name" | tr '[:lower:]' '[:upper:]') 1 \"\" \"$("$program" --version)\""
echo ".SH NAME"
printf '%s \\- %s\n' "$name" "$(echo "$help" | head -n 1 | sed 's/\.$//')"
echo ".SH DESCRIPTION"
echo "$help" | tail -n +3 | to_roff
# A command has an entry or a Usage line of its own.
commands=$(echo "$help" | sed -n "s/^  \([a-z][a-z]*\) .*/\1/p; s/^   *$name \([a-z][a-z]*\) .*/\1/p")
for command in $(echo "$commands" | grep -vx "$name" | awk '!seen[$0]++'); do
    echo ".SS $name $command"
    "$program" "$command" --help | to_roff
done
cat "$2"
