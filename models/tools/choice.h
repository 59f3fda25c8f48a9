/* A request's tools, as a constraint that makes the model call them in its own format. */
#pragma once

#include "base/json.h"
#include "models/tools/format.h"

typedef struct {
    const st_json *tools; /* OpenAI's array, in which every tool's function has a name */
    st_str name;          /* of the one function to call, which is among them; or empty */
    bool parallel;        /* there may be several calls */
    /* The model may write text instead, or first. Only the arguments of tools that are marked
     * `strict` are then held to their schemas. */
    bool optional;
} st_call_rules;

/* Appends one part of a constraint (models/grammar/constraint.h). The format has tools. */
void st_tool_constraint(st_buf *out, const st_reply_format *format, const st_call_rules *rules);
