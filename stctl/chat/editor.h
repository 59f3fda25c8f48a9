/* Typing one message, with the usual keys, the messages before it, and pastes of several lines. It
 * reads the standard input and draws on the standard error. */
#pragma once

#include "base/memory.h"
#include "base/text.h"

/* For st_terminal_enter: they make the terminal mark what is pasted. */
#define ST_EDITOR_ON "\033[?2004h"
#define ST_EDITOR_OFF "\033[?2004l"

/* Zero-initialise it. */
typedef struct {
    ST_VECTOR(char *) history;
} st_editor;

typedef enum {
    ST_EDIT_ENTERED,
    ST_EDIT_INTERRUPTED, /* by Ctrl-C on an empty line; on any other it only empties the line */
    ST_EDIT_CLOSED,
} st_edit_outcome;

/* `text` is empty at first. */
st_edit_outcome st_editor_read(st_editor *editor, st_buf *text);
void st_editor_free(st_editor *editor);
