#include "models/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"

enum { MAX_FRUITLESS_TRIES = 4, CHUNK_BYTES = 1 << 20, BAR_WIDTH = 24, QUIET_BYTES = 1 << 20 };

typedef struct {
    const st_remote_file *file;
    char *path; /* of the partial blob */
    int descriptor;
    uint64_t length; /* so far, all of it hashed */
    EVP_MD_CTX *digest;
    bool terminal;
    uint64_t fetched;
    double started_s, shown_s;
} download;

/* A bar that is redrawn on a terminal, and a line now and then in a log. */
static void show_progress(download *d) {
    double now = st_clock_monotonic_s();
    bool done = d->length == d->file->size;
    if (d->file->size < QUIET_BYTES || (!done && now - d->shown_s < (d->terminal ? 0.1 : 5)))
        return;
    d->shown_s = now;
    double share = (double)d->length / (double)d->file->size;
    char bar[BAR_WIDTH + 1] = "";
    for (int i = 0; i < BAR_WIDTH; i++)
        bar[i] = i < (int)(share * BAR_WIDTH) ? '#' : '-';
    char *line =
        st_format("%-.32s [%s] %3d%% of %.0f MB, %.1f MB/s", d->file->name, bar, (int)(share * 100),
                  (double)d->file->size / 1e6, (double)d->fetched / 1e6 / (now - d->started_s));
    if (d->terminal)
        fprintf(stderr, "\r%s\033[K%s", line, done ? "\n" : "");
    else
        st_log(ST_LOG_INFO, "%s", line);
    free(line);
}

static void restart_digest(download *d) {
    bool large = strlen(d->file->hash) == ST_SHA256_DIGITS;
    ST_ASSERT(EVP_DigestInit_ex(d->digest, large ? EVP_sha256() : EVP_sha1(), NULL));
    if (!large) { /* Git hashes a header and its NUL first */
        char header[32];
        int length = snprintf(header, sizeof header, "blob %" PRIu64, d->file->size);
        EVP_DigestUpdate(d->digest, header, (size_t)length + 1);
    }
    d->length = 0;
}

static bool discard(download *d, st_error *error) {
    restart_digest(d);
    return ftruncate(d->descriptor, 0) == 0 || st_hub_cache_fail(d->path, error);
}

static bool hash_matches(download *d) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned int length = 0;
    char digits[2 * EVP_MAX_MD_SIZE + 1] = "";
    EVP_DigestFinal_ex(d->digest, digest, &length);
    for (size_t i = 0; i < length; i++)
        snprintf(digits + 2 * i, 3, "%02x", digest[i]);
    return d->length == d->file->size && strcmp(digits, d->file->hash) == 0;
}

/* Takes in what an earlier run left. */
static bool resume(download *d, const st_http *http, st_error *error) {
    char *chunk = st_alloc(CHUNK_BYTES, 1);
    bool ok = true;
    restart_digest(d);
    while (ok) {
        ssize_t count = pread(d->descriptor, chunk, CHUNK_BYTES, (off_t)d->length);
        if (count <= 0)
            break;
        EVP_DigestUpdate(d->digest, chunk, (size_t)count);
        d->length += (uint64_t)count;
        ok = st_http_pause(http, 0, error);
    }
    free(chunk);
    return ok;
}

static bool receive(void *context, uint64_t offset, st_str bytes, st_error *error) {
    download *d = context;
    if (offset == 0 && d->length && !discard(d, error)) /* the server does not do ranges */
        return false;
    if (offset != d->length || bytes.length > d->file->size - d->length)
        return st_fail(error, "the server sends more or other bytes than it listed; try again");
    for (size_t done = 0; done < bytes.length;) {
        ssize_t count = pwrite(d->descriptor, bytes.data + done, bytes.length - done,
                               (off_t)(d->length + done));
        if (count < 0 && errno != EINTR)
            return st_hub_cache_fail(d->path, error);
        done += count < 0 ? 0 : (size_t)count;
    }
    EVP_DigestUpdate(d->digest, bytes.data, bytes.length);
    d->length += bytes.length;
    d->fetched += bytes.length;
    show_progress(d);
    return true;
}

/* Asks for the rest until it has come, or several tries in a row have brought nothing new. */
static bool fetch_rest(download *d, st_remote *remote, st_error *error) {
    uint64_t furthest = d->length;
    for (int fruitless = 0; d->length < d->file->size;) {
        st_http_request request = {.offset = d->length, .receive = receive, .context = d};
        if (st_remote_get(remote, d->file, request, error))
            return true;
        if (d->terminal && d->fetched && d->file->size >= QUIET_BYTES)
            fputc('\n', stderr);
        fruitless = d->length > furthest ? 0 : fruitless + 1;
        furthest = ST_MAX(furthest, d->length);
        if (!remote->reply.transient || fruitless == MAX_FRUITLESS_TRIES ||
            !st_http_pause(remote->http, 0.1 * (1 << 2 * fruitless), error))
            return false;
    }
    return true;
}

static bool fetch_and_verify(download *d, st_remote *remote, st_error *error) {
    if (!resume(d, remote->http, error))
        return false;
    /* What an earlier run left may be what is wrong, so a resumed file gets a second try. */
    for (int tries = d->length ? 2 : 1; tries > 0; tries--) {
        if (!fetch_rest(d, remote, error))
            return false;
        if (hash_matches(d))
            return true;
        if (!discard(d, error))
            return false;
    }
    return st_fail(error, "what arrived lacks the size or hash that the hub lists, and was "
                          "discarded; try again, and check any proxy");
}

static bool write_blob(st_remote *remote, const st_remote_file *file, const char *blob,
                       st_error *error) {
    download d = {.file = file,
                  .path = st_format("%s.incomplete", blob),
                  .digest = EVP_MD_CTX_new(),
                  .terminal = isatty(STDERR_FILENO) && !st_log_is_json()};
    ST_ASSERT(d.digest);
    d.started_s = d.shown_s = st_clock_monotonic_s();
    d.descriptor = open(d.path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    bool ok = d.descriptor >= 0 || st_hub_cache_fail(d.path, error);
    if (ok) {
        st_log(ST_LOG_INFO, "downloading %s of %s", file->name, remote->name);
        ok = fetch_and_verify(&d, remote, error) &&
             ((fsync(d.descriptor) == 0 && rename(d.path, blob) == 0) ||
              st_hub_cache_fail(blob, error));
        close(d.descriptor);
    }
    EVP_MD_CTX_free(d.digest);
    free(d.path);
    return ok;
}

/* Where the file system has no locks, the hash still catches two writers. */
static bool wait_for_lock(int descriptor, const st_remote *remote, const st_remote_file *file,
                          st_error *error) {
    for (bool first = true; flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
         first = false) {
        if (first)
            st_log(ST_LOG_INFO, "waiting for another process that is downloading %s", file->name);
        if (!st_http_pause(remote->http, 0.1, error))
            return false;
    }
    return true;
}

static bool ensure_blob(st_remote *remote, const st_hub_cache *cache, const st_remote_file *file,
                        st_error *error) {
    char *blob = st_format("%s/blobs/%s", cache->folder, file->hash);
    char *lock = st_format("%s/%s.lock", cache->locks, file->hash);
    bool ok = st_hub_cache_prepare(blob, error) && st_hub_cache_prepare(lock, error);
    int descriptor = ok ? open(lock, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0664) : -1;
    if (descriptor >= 0) {
        ok = wait_for_lock(descriptor, remote, file, error) &&
             (st_hub_cache_holds(blob, file->size) || write_blob(remote, file, blob, error));
        close(descriptor);
    } else if (ok) {
        ok = st_hub_cache_fail(lock, error);
    }
    free(lock);
    free(blob);
    return ok;
}

bool st_hub_download(st_remote *remote, const st_hub_cache *cache, const st_remote_file *file,
                     st_error *error) {
    char *path = st_format("%s/snapshots/%s/%s", cache->folder, remote->commit, file->name);
    bool present = st_hub_cache_holds(path, file->size);
    free(path);
    if (present)
        return true;
    if (!file->hash[0])
        return st_fail(error,
                       "the hub gives no valid hash for %s; if the model is gated, accept "
                       "its terms and set HF_TOKEN",
                       file->name);
    if (ensure_blob(remote, cache, file, error))
        return st_hub_cache_link(cache, remote->commit, file, error);
    st_error_prefix(error, "%s", file->name);
    return false;
}
