#include "server/api/conversation.h"

#include <string.h>

static bool is_function_name(st_str name) {
    enum { MAX_NAME_BYTES = 256 };
    for (size_t i = 0; i < name.length; i++)
        if ((unsigned char)name.data[i] < ' ')
            return false;
    return name.length > 0 && name.length <= MAX_NAME_BYTES;
}

static bool check_tools(const st_body *body, const st_json *tools) {
    size_t index = 0;
    ST_JSON_FOREACH (tool, tools) {
        const st_json *function = st_json_get(tool, "function");
        const st_json *parameters = st_json_get(function, "parameters");
        st_str type = ST_STR("function"), name = {0};
        st_json_string(st_json_get(tool, "type"), &type);
        st_json_string(st_json_get(function, "name"), &name);
        if (!st_str_is(type, "function") || !is_function_name(name) ||
            (parameters && st_json_type_of(parameters) != ST_JSON_OBJECT))
            return st_refuse_field(body->failure, "tools",
                                   "tools[%zu] must be like {\"type\": \"function\", \"function\": "
                                   "{\"name\": \"f\", \"parameters\": {\"type\": \"object\"}}}",
                                   index);
        index++;
    }
    return true;
}

static void write_member(st_buf *out, const st_json *member) {
    st_buf_puts(out, out->length > 1 ? "," : "");
    st_json_write_string(out, st_json_key(member));
    st_buf_puts(out, ":");
    st_json_write(out, member);
}

/* The server's variables, with the request's laid over them. */
static st_json *merge_variables(const st_json *defaults, const st_json *stated) {
    st_buf text = {0};
    st_buf_puts(&text, "{");
    ST_JSON_FOREACH (member, defaults) {
        bool replaced = false;
        ST_JSON_FOREACH (other, stated)
            replaced |= st_str_equal(st_json_key(member), st_json_key(other));
        if (!replaced)
            write_member(&text, member);
    }
    ST_JSON_FOREACH (member, stated)
        write_member(&text, member);
    st_buf_puts(&text, "}");
    st_error error;
    st_json *merged = st_json_parse(st_buf_str(&text), (st_json_options){0}, &error);
    ST_ASSERT(merged);
    st_buf_free(&text);
    return merged;
}

static bool read_chat(const st_body *body, st_chat *chat) {
    if (!st_body_nested(body, "messages", ST_JSON_ARRAY, &chat->messages) ||
        !st_body_nested(body, "tools", ST_JSON_ARRAY, &chat->tools) ||
        !st_body_nested(body, "documents", ST_JSON_ARRAY, &chat->documents) ||
        !st_body_nested(body, "chat_template_kwargs", ST_JSON_OBJECT, &chat->kwargs) ||
        !st_body_bool(body, "continue_final_message", &chat->continue_final_message))
        return false;
    chat->add_generation_prompt = !chat->continue_final_message;
    if (!st_body_bool(body, "add_generation_prompt", &chat->add_generation_prompt))
        return false;
    if (chat->add_generation_prompt && chat->continue_final_message)
        return st_refuse_field(body->failure, "continue_final_message",
                               "continue_final_message and add_generation_prompt cannot both be "
                               "true; leave one out");
    if (!st_json_first(chat->messages))
        return st_refuse_field(body->failure, "messages",
                               "messages is required, as an array such as [{\"role\": \"user\", "
                               "\"content\": \"Hello\"}]");
    return check_tools(body, chat->tools);
}

bool st_conversation_render(const st_body *body, st_buf *prompt) {
    const st_served_chat *served = &body->served->chat;
    st_chat chat = {.checks_roles = true};
    if (!read_chat(body, &chat))
        return false;
    if (!served->template)
        return st_refuse(body->failure, 400, "no_chat_template", "messages",
                         "this model has no chat template; use /v1/completions, or start the "
                         "server with --set chat_template=FILE");
    st_json *merged = served->variables ? merge_variables(served->variables, chat.kwargs) : NULL;
    chat.kwargs = merged ? merged : chat.kwargs;
    st_error error;
    bool ok = st_chat_template_render(served->template, &chat, prompt, &error) ||
              st_refuse_field(body->failure, "messages", "%s", error.message);
    st_json_free(merged);
    if (ok && body->allowance && prompt->length > body->allowance->prompt_bytes) {
        body->allowance->exceeded = true;
        return false;
    }
    return ok;
}

void st_conversation_keep_one_bos(const st_tokenizer *tokenizer, st_tokens *tokens) {
    int32_t *ids = tokens->items;
    if (tokens->count > 1 && ids[0] == ids[1] && st_tokenizer_bytes(tokenizer, ids[0]).length == 0)
        memmove(ids, ids + 1, --tokens->count * sizeof *ids);
}
