/* A file that a long task writes when it ends. */
#pragma once

#include "base/text.h"

/* Finds out beforehand whether it can be written, and leaves it as it is. `path` may be NULL. */
bool st_output_file_check(const char *path, st_error *error);

bool st_output_file_write(const char *path, st_str text, st_error *error);
