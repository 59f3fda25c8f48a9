#pragma once
#include <stdlib.h>
inline int tune(const char *name, int fallback) {
    const char *value = getenv(name);
    return value ? atoi(value) : fallback;
}
