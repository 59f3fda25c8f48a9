/* From a body's messages and tools to a prompt's text. */
#pragma once

#include "server/api/body.h"

/* Reads messages, tools, documents, chat_template_kwargs, add_generation_prompt and
 * continue_final_message, and appends what the model's template makes of them. */
bool st_conversation_render(const st_body *body, st_buf *prompt);

/* Drops the BOS that the tokenizer added, if the template had written one. */
void st_conversation_keep_one_bos(const st_tokenizer *tokenizer, st_tokens *tokens);
