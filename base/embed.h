/* Files that are part of a program. */
#pragma once

/* Defines `name` as a NUL-terminated copy of a file, whose path starts at the project's root. The
 * compiler does not list the file as a dependency, so the Makefile must. */
#define ST_EMBED(name, path)                                                                       \
    __asm__(".pushsection .rodata\n" #name ":\n.incbin \"" path "\"\n.byte 0\n.popsection");       \
    extern const char name[] __attribute__((visibility("hidden")))
