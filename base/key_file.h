/* Files that hold bearer keys, and the place where a front leaves an admin key of its own making
 * for stctl on the same host. */
#pragma once

#include "base/memory.h"
#include "base/text.h"

typedef ST_VECTOR(char *) st_keys;

/* Appends a file's keys: one a line, and at least one. An error never quotes the file. */
bool st_key_file_read(const char *path, st_keys *keys, st_error *error);
void st_keys_free(st_keys *keys);

/* Writes the admin key of the front at this address where only this user can read it. Returns the
 * file's path, to be released with free(), or NULL. */
char *st_admin_key_publish(const char *key, const char *host, uint32_t port, st_error *error);

/* The path of the file for the front that `host` and `port` reach, or NULL if that front is not
 * this user's and on this machine. Release it with free(). */
char *st_admin_key_find(const char *host, uint32_t port);

/* Whether `host`, a name or an address with no brackets, always means this machine's loopback. */
bool st_host_is_loopback(const char *host);
