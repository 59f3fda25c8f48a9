#include "base/output_file.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

bool st_output_file_check(const char *path, st_error *error) {
    if (!path)
        return true;
    FILE *made = fopen(path, "wx");
    FILE *file = made ? made : fopen(path, "a");
    if (!file)
        return st_fail(error, "cannot write %s: %s", path, strerror(errno));
    if (made)
        unlink(path);
    fclose(file);
    return true;
}

bool st_output_file_write(const char *path, st_str text, st_error *error) {
    FILE *file = fopen(path, "w");
    bool written = file && fwrite(text.data, 1, text.length, file) == text.length;
    written = file && fclose(file) == 0 && written;
    return written || st_fail(error, "cannot write %s: %s", path, strerror(errno));
}
