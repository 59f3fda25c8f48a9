#include "stctl/batch/record.h"

#include <openssl/evp.h>
#include <string.h>

#include "stctl/output.h"

enum { DIGEST_BYTES = 32 };

/* Line breaks are left out, so that saving a file with other ones does not change it. */
static void append_digest(st_buf *out, st_str text) {
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    ST_ASSERT(hash && EVP_DigestInit_ex(hash, EVP_sha256(), NULL));
    for (size_t from = 0, at = 0; at <= text.length; at++)
        if (at == text.length || text.data[at] == '\n' || text.data[at] == '\r') {
            EVP_DigestUpdate(hash, text.data + from, at - from);
            from = at + 1;
        }
    unsigned char digest[DIGEST_BYTES];
    ST_ASSERT(EVP_DigestFinal_ex(hash, digest, NULL));
    EVP_MD_CTX_free(hash);
    static const char DIGITS[] = "0123456789abcdef";
    for (size_t i = 0; i < DIGEST_BYTES; i++)
        st_buf_append(out, (char[]){DIGITS[digest[i] >> 4], DIGITS[digest[i] & 15]}, 2);
}

/* It is escaped as for a terminal, where such files are often shown. */
static void write_record(st_batch_result *result, st_str model, const char *key, st_str value) {
    st_buf text = {0};
    st_buf_printf(&text, ST_BATCH_RECORD_START "\"index\":%zu,\"line\":%zu,\"sha256\":\"",
                  result->entry.index, result->entry.line);
    append_digest(&text, result->entry.text);
    st_buf_puts(&text, "\",\"model\":");
    st_json_write_string(&text, model);
    st_buf_printf(&text, ",\"%s\":", key);
    st_buf_append_str(&text, value);
    st_buf_puts(&text, "}\n");
    st_output_escape(&result->record, st_buf_str(&text));
    st_buf_free(&text);
}

void st_batch_result_from_reply(st_batch_result *result, st_str model, const st_json *reply) {
    const st_json *failure = st_json_get(reply, "error"), *usage = st_json_get(reply, "usage");
    st_str message = {0};
    st_json_string(st_json_get(failure, "message"), &message);
    if (failure)
        st_buf_append_str(&result->failure, message.length ? message : ST_STR("it was refused"));
    st_json_integer(st_json_get(usage, "prompt_tokens"), &result->prompt_tokens);
    st_json_integer(st_json_get(usage, "completion_tokens"), &result->completion_tokens);
    st_buf value = {0};
    st_json_write(&value, failure ? failure : reply);
    write_record(result, model, failure ? "error" : "reply", st_buf_str(&value));
    st_buf_free(&value);
}

void st_batch_result_fail(st_batch_result *result, st_str model, const char *type, const char *code,
                          const char *message) {
    st_buf value = {0};
    st_buf_puts(&value, "{\"message\":");
    st_json_write_string(&value, st_str_from(message));
    st_buf_printf(&value, ",\"type\":\"%s\",\"param\":null,\"code\":\"%s\"}", type, code);
    st_buf_puts(&result->failure, message);
    write_record(result, model, "error", st_buf_str(&value));
    st_buf_free(&value);
}

void st_batch_result_free(st_batch_result *result) {
    st_buf_free(&result->record);
    st_buf_free(&result->failure);
}

static int64_t integer_member(const st_json *record, const char *key, int64_t otherwise) {
    st_json_integer(st_json_get(record, key), &otherwise);
    return otherwise;
}

int64_t st_batch_record_version(const st_json *record) {
    int64_t version = integer_member(record, "stserve_batch", 0);
    bool has_outcome = st_json_get(record, "reply") || st_json_get(record, "error");
    return version > 1 || (version == 1 && has_outcome) ? version : 0;
}

bool st_batch_record_is_at(const st_json *record, const st_batch_entry *entry) {
    return integer_member(record, "index", -1) == (int64_t)entry->index &&
           integer_member(record, "line", -1) == (int64_t)entry->line;
}

bool st_batch_record_has_text(const st_json *record, const st_batch_entry *entry) {
    st_str stored = {0};
    st_json_string(st_json_get(record, "sha256"), &stored);
    st_buf digest = {0};
    append_digest(&digest, entry->text);
    bool same = st_str_equal(stored, st_buf_str(&digest));
    st_buf_free(&digest);
    return same;
}
