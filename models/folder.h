/* The files of a model's folder. */
#pragma once

#include "base/json.h"
#include "base/memory.h"

#define ST_WEIGHTS_FILE "model.safetensors"
#define ST_WEIGHTS_INDEX_FILE "model.safetensors.index.json"

bool st_folder_has(const char *folder, const char *name);

/* A file that must be there and hold a JSON object. */
st_json *st_folder_read_json(const char *folder, const char *name, st_error *error);

/* Whether `name`, which came from a file or a server, can only mean an entry of one folder. */
bool st_is_plain_name(st_str name);

typedef ST_VECTOR(char *) st_names;

/* Appends the names of the files that hold the weights: the one file, or those that the index
 * lists, each once. It does not check that the shards exist. */
bool st_folder_weight_files(const char *folder, st_names *files, st_error *error);
void st_names_free(st_names *names);
