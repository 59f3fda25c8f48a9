/* Which files a model needs, and when the cache may stand in for the hub. */
#include "models/hub.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/log.h"
#include "models/folder.h"
#include "models/hub/download.h"
#include "models/model.h"

static const struct {
    const char *name;
    bool required;
} SMALL_FILES[] = {
    {"config.json", true},          {"generation_config.json", false},
    {"tokenizer.json", true},       {"tokenizer_config.json", false},
    {"chat_template.jinja", false},
};

/* "name" or "owner/name", by the hub's rules, which leave no way out of a folder or a URL's path.
 */
static bool is_hub_name(const char *name) {
    enum { MAX_PART = 96 };
    if (strstr(name, "..") || strstr(name, "--") || strchr(name, '/') != strrchr(name, '/'))
        return false;
    for (const char *part = name;; part++) {
        size_t length = 0;
        while (isalnum((unsigned char)part[length]) ||
               (part[length] && strchr("-._", part[length])))
            length++;
        if (!length || length > MAX_PART || part[0] == '.' || part[0] == '-')
            return false;
        part += length;
        if (*part != '/')
            return !*part;
    }
}

static bool is_offline(void) {
    static const char *const YES[] = {"1", "on", "yes", "true"};
    const char *value = st_hub_setting("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < ST_COUNT(YES); i++)
        if (strcasecmp(value, YES[i]) == 0)
            return true;
    return false;
}

static bool has_weights(const char *snapshot) {
    st_names files = {0};
    st_error absent;
    bool whole = st_folder_weight_files(snapshot, &files, &absent);
    for (size_t i = 0; whole && i < files.count; i++)
        whole = st_folder_has(snapshot, files.items[i]);
    st_names_free(&files);
    return whole;
}

/* The snapshot last fetched, if it has all that is needed. */
static char *find_cached(const st_hub_cache *cache, bool weights) {
    char *snapshot = st_hub_cache_snapshot(cache, NULL);
    bool whole = snapshot && (!weights || has_weights(snapshot));
    for (size_t i = 0; whole && i < ST_COUNT(SMALL_FILES); i++)
        whole = !SMALL_FILES[i].required || st_folder_has(snapshot, SMALL_FILES[i].name);
    if (whole)
        return snapshot;
    free(snapshot);
    return NULL;
}

static bool fetch(st_remote *remote, const st_hub_cache *cache, const char *name, bool required,
                  st_error *error) {
    const st_remote_file *file = st_remote_find(remote, name);
    if (file)
        return st_hub_download(remote, cache, file, error);
    return !required ||
           st_fail(error,
                   "the repository has no %s; name a model in Hugging Face's format, with "
                   "its weights in safetensors",
                   name);
}

static bool fetch_weights(st_remote *remote, const st_hub_cache *cache, const char *snapshot,
                          st_error *error) {
    st_model model; /* one that would be refused is refused before its gigabytes are fetched */
    if (!st_model_read(&model, snapshot, error))
        return false;
    if (st_remote_find(remote, ST_WEIGHTS_FILE) || !st_remote_find(remote, ST_WEIGHTS_INDEX_FILE))
        return fetch(remote, cache, ST_WEIGHTS_FILE, true, error);
    st_names shards = {0};
    bool ok = fetch(remote, cache, ST_WEIGHTS_INDEX_FILE, true, error) &&
              st_folder_weight_files(snapshot, &shards, error);
    for (size_t i = 0; ok && i < shards.count; i++)
        ok = fetch(remote, cache, shards.items[i], true, error);
    st_names_free(&shards);
    return ok;
}

/* refs/main moves last, so an update that fails leaves the old snapshot in use. */
static char *fetch_snapshot(st_remote *remote, const st_hub_cache *cache, bool weights,
                            st_error *error) {
    if (!st_remote_list(remote, error))
        return NULL;
    char *snapshot = st_hub_cache_snapshot(cache, remote->commit);
    bool ok = true;
    for (size_t i = 0; ok && i < ST_COUNT(SMALL_FILES); i++)
        ok = fetch(remote, cache, SMALL_FILES[i].name, SMALL_FILES[i].required, error);
    if (ok && (!weights || fetch_weights(remote, cache, snapshot, error)) &&
        st_hub_cache_set_main(cache, remote->commit, error))
        return snapshot;
    free(snapshot);
    return NULL;
}

static char *resolve_online(const char *name, const st_hub_cache *cache, st_hub_options options,
                            st_error *error) {
    st_remote remote;
    char *snapshot = st_remote_open(&remote, name, cache->home, options.cancel, error)
                         ? fetch_snapshot(&remote, cache, options.weights, error)
                         : NULL;
    st_remote_close(&remote);
    if (snapshot || (options.cancel && atomic_load(options.cancel)))
        return snapshot;
    snapshot = find_cached(cache, options.weights);
    if (snapshot)
        st_log(ST_LOG_WARNING, "%s: using the cached copy, which may be out of date: %s", name,
               error->message);
    return snapshot;
}

static char *resolve_offline(const st_hub_cache *cache, bool weights, st_error *error) {
    char *snapshot = find_cached(cache, weights);
    if (!snapshot)
        st_error_set(error,
                     "no such folder, %s holds no whole copy, and HF_HUB_OFFLINE is set; "
                     "unset it to download the model",
                     cache->folder);
    return snapshot;
}

char *st_hub_resolve(const char *name, st_hub_options options, st_error *error) {
    struct stat status;
    bool exists = stat(name, &status) == 0;
    if (exists && S_ISDIR(status.st_mode))
        return st_format("%s", name);
    if (exists || !is_hub_name(name)) {
        st_error_set(error, "%s: %s; give the model's folder, or a hub name such as owner/model",
                     name, exists ? "it is a file" : "no such folder");
        return NULL;
    }
    st_hub_cache cache;
    char *snapshot = NULL;
    if (st_hub_cache_open(&cache, name, error))
        snapshot = is_offline() ? resolve_offline(&cache, options.weights, error)
                                : resolve_online(name, &cache, options, error);
    if (!snapshot)
        st_error_prefix(error, "%s", name);
    st_hub_cache_close(&cache);
    return snapshot;
}
