/* Reading a request's JSON body. Null means absent, an absent field leaves `out` alone, and a bad
 * one fills in the failure and returns false. Safe on any thread. */
#pragma once

#include "base/config.h"
#include "base/json.h"
#include "server/request.h"
#include "server/served_model.h"

typedef struct {
    const st_json *object;
    const st_config *config;
    const st_served_model *served;
    st_failure *failure;
} st_fields;

/* The body's tree, whose root is an object; or NULL. */
st_json *st_fields_parse(st_str body, const st_served_model *served, st_failure *failure);

/* Refuses any other key, naming the nearest of these. */
bool st_fields_allow_only(const st_fields *fields, const char *const *names, size_t count);

bool st_fields_bool(const st_fields *fields, const char *name, bool *out);
bool st_fields_integer(const st_fields *fields, const char *name, int64_t least, int64_t most,
                       int64_t *out);
bool st_fields_float(const st_fields *fields, const char *name, double least, double most,
                     float *out);
bool st_fields_text(const st_fields *fields, const char *name, st_str *out);
/* Appends an array of the model's token ids. */
bool st_fields_tokens(const st_fields *fields, const char *name, st_tokens *out);
