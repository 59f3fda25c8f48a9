#include "stctl/chat/editor.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "stctl/interrupt.h"
#include "stctl/output.h"
#include "stctl/terminal.h"

#define CONTROL(letter) ((letter) - '@')

enum { MARGIN = 2, TAB_WIDTH = 4, RUBOUT = 0x7F };

typedef struct {
    st_editor *editor;
    st_buf *text;
    size_t cursor;       /* a byte of `text` */
    uint32_t cursor_row; /* on the screen, below the first that was drawn */
    size_t recalled;     /* how far back in the history it is */
    char *draft;         /* what was typed before going there */
    bool pasting;
    uint32_t last_key;
} edit;

static st_utf8_char character_at(const edit *e, size_t at) {
    return st_utf8_next((st_str){e->text->data + at, e->text->length - at});
}

static size_t before(const edit *e, size_t at) {
    while (at > 0 && (e->text->data[--at] & 0xC0) == 0x80)
        continue;
    return at;
}

static size_t after(const edit *e, size_t at) {
    return at < e->text->length ? at + character_at(e, at).length : at;
}

static bool is_blank(const edit *e, size_t at) {
    return isspace((unsigned char)e->text->data[at]);
}

static size_t word_before(const edit *e, size_t at) {
    while (at > 0 && is_blank(e, at - 1))
        at--;
    while (at > 0 && !is_blank(e, at - 1))
        at--;
    return at;
}

static size_t word_after(const edit *e, size_t at) {
    while (at < e->text->length && is_blank(e, at))
        at++;
    while (at < e->text->length && !is_blank(e, at))
        at++;
    return at;
}

static void replace(edit *e, size_t from, size_t to, st_str with) {
    st_buf tail = {0};
    st_buf_append(&tail, e->text->data + to, e->text->length - to);
    e->text->length = from;
    st_buf_append_str(e->text, with);
    e->cursor = e->text->length;
    st_buf_append_str(e->text, st_buf_str(&tail));
    st_buf_free(&tail);
}

static void erase(edit *e, size_t from, size_t to) {
    replace(e, from, to, ST_STR(""));
}

static void insert(edit *e, uint32_t key) {
    bool control = key < ' ' || (key >= RUBOUT && key <= 0x9F);
    if (key >= ST_KEY_NONE || (control && key != '\n' && key != '\t'))
        return;
    st_buf bytes = {0};
    st_utf8_append(&bytes, key);
    replace(e, e->cursor, e->cursor, st_buf_str(&bytes));
    st_buf_free(&bytes);
}

static void recall(edit *e, size_t back) {
    size_t count = e->editor->history.count;
    if (back > count || back == e->recalled)
        return;
    if (e->recalled == 0) {
        free(e->draft);
        e->draft = st_str_copy(st_buf_str(e->text));
    }
    e->recalled = back;
    const char *text = back ? e->editor->history.items[count - back] : e->draft;
    replace(e, 0, e->text->length, st_str_from(text));
}

static void print_prompt(st_buf *out) {
    st_buf_printf(out, "%s>%s ", st_output_style(stderr, ST_STYLE_BOLD),
                  st_output_style(stderr, ST_STYLE_PLAIN));
}

typedef struct {
    uint32_t row, column;
} place;

/* Appends the rows from `first` to `last`, and returns where the cursor is. Rows are broken here,
 * short of the last column, since terminals differ in what they do there. */
static place lay_out(const edit *e, uint32_t columns, uint32_t first, uint32_t last, st_buf *out) {
    place at = {0, MARGIN}, cursor = at;
    for (size_t i = 0; i < e->text->length && at.row <= last; i = after(e, i)) {
        uint32_t point = character_at(e, i).code_point;
        uint32_t width = point == '\t' ? TAB_WIDTH : st_terminal_width(point);
        if (point == '\n' || (at.column > MARGIN && at.column + width >= columns)) {
            at = (place){at.row + 1, MARGIN};
            if (at.row > first && at.row <= last)
                st_buf_printf(out, "\n%*s", MARGIN, "");
            cursor = i == e->cursor && point != '\n' ? at : cursor;
        }
        bool shown = at.row >= first && at.row <= last;
        if (shown && point == '\t')
            st_buf_printf(out, "%*s", TAB_WIDTH, "");
        else if (shown && point != '\n')
            st_utf8_append(out, point);
        at.column += point == '\n' ? 0 : width;
        cursor = after(e, i) == e->cursor ? at : cursor;
    }
    return cursor;
}

static void wipe(edit *e, st_buf *out) {
    if (e->cursor_row)
        st_buf_printf(out, "\033[%uA", e->cursor_row);
    st_buf_puts(out, "\r\033[J");
    e->cursor_row = 0;
}

static void show(st_buf *out) {
    fputs(out->data, stderr);
    st_buf_free(out);
}

/* What has scrolled off cannot be wiped, so a tall message shows only the rows up to its cursor. */
static void draw(edit *e) {
    st_terminal_size size = st_terminal_measure(stderr);
    st_buf out = {0}, rows = {0};
    place cursor = lay_out(e, size.columns, UINT32_MAX, UINT32_MAX, &rows);
    uint32_t first = cursor.row < size.rows ? 0 : cursor.row - size.rows + 1, rows_below = 0;
    lay_out(e, size.columns, first, first + size.rows - 1, &rows);
    for (size_t i = 0; i < rows.length; i++)
        rows_below += rows.data[i] == '\n';
    wipe(e, &out);
    print_prompt(&out);
    st_buf_append_str(&out, st_buf_str(&rows));
    e->cursor_row = cursor.row - first;
    if (rows_below > e->cursor_row)
        st_buf_printf(&out, "\033[%uA", rows_below - e->cursor_row);
    st_buf_printf(&out, "\r\033[%uC", cursor.column);
    st_buf_free(&rows);
    show(&out);
}

/* For good, and wrapped by the terminal, so that it can be copied. */
static void draw_finally(edit *e) {
    st_buf out = {0};
    wipe(e, &out);
    print_prompt(&out);
    st_output_escape(&out, st_buf_str(e->text));
    st_buf_puts(&out, "\n");
    show(&out);
}

static size_t moved_cursor(const edit *e, uint32_t key) {
    switch (key) {
    case ST_KEY_LEFT:
    case CONTROL('B'):
        return before(e, e->cursor);
    case ST_KEY_RIGHT:
    case CONTROL('F'):
        return after(e, e->cursor);
    case ST_KEY_WORD_LEFT:
        return word_before(e, e->cursor);
    case ST_KEY_WORD_RIGHT:
        return word_after(e, e->cursor);
    case ST_KEY_HOME:
    case CONTROL('A'):
        return 0;
    case ST_KEY_END:
    case CONTROL('E'):
        return e->text->length;
    default:
        return e->cursor;
    }
}

static void press(edit *e, uint32_t key) {
    switch (key) {
    case RUBOUT:
    case CONTROL('H'):
        erase(e, before(e, e->cursor), e->cursor);
        break;
    case ST_KEY_DELETE:
    case CONTROL('D'):
        erase(e, e->cursor, after(e, e->cursor));
        break;
    case CONTROL('W'):
        erase(e, word_before(e, e->cursor), e->cursor);
        break;
    case CONTROL('U'):
        erase(e, 0, e->cursor);
        break;
    case CONTROL('K'):
        erase(e, e->cursor, e->text->length);
        break;
    case ST_KEY_UP:
    case CONTROL('P'):
        recall(e, e->recalled + 1);
        break;
    case ST_KEY_DOWN:
    case CONTROL('N'):
        recall(e, e->recalled ? e->recalled - 1 : 0);
        break;
    case CONTROL('L'):
        fputs("\033[H\033[2J", stderr);
        e->cursor_row = 0;
        break;
    case ST_KEY_RESUMED:
        e->cursor_row = 0;
        break;
    default:
        e->cursor = moved_cursor(e, key);
        insert(e, key == ST_KEY_ALT_ENTER ? '\n' : key);
    }
}

/* Keys that are waiting are all taken before anything is drawn. */
static uint32_t next_key(edit *e) {
    uint32_t key = st_terminal_read_key(0);
    if (key == ST_KEY_NONE) {
        draw(e);
        key = st_terminal_read_key(INFINITY);
    }
    bool repeats_break = e->last_key == '\r' && key == '\n';
    e->last_key = key;
    if (repeats_break)
        return ST_KEY_NONE;
    return key == '\r' ? '\n' : key;
}

static st_edit_outcome take_keys(edit *e) {
    for (;;) {
        uint32_t key = next_key(e);
        bool empty = e->text->length == 0;
        if (key == ST_KEY_CLOSED || (key == CONTROL('D') && empty && !e->pasting))
            return ST_EDIT_CLOSED;
        if (key == '\n' && !e->pasting)
            return ST_EDIT_ENTERED;
        if (key == ST_KEY_INTERRUPT) {
            st_interrupt_clear();
            if (empty)
                return ST_EDIT_INTERRUPTED;
            erase(e, 0, e->text->length);
            e->pasting = false;
        } else if (key == ST_KEY_PASTE_BEGIN || key == ST_KEY_PASTE_END) {
            e->pasting = key == ST_KEY_PASTE_BEGIN;
        } else {
            (e->pasting ? insert : press)(e, key);
        }
    }
}

st_edit_outcome st_editor_read(st_editor *editor, st_buf *text) {
    st_buf_reserve(text, 0);
    edit e = {.editor = editor, .text = text};
    st_edit_outcome outcome = take_keys(&e);
    draw_finally(&e);
    if (outcome == ST_EDIT_ENTERED && text->length > 0)
        ST_PUSH(&editor->history, st_str_copy(st_buf_str(text)));
    free(e.draft);
    return outcome;
}

void st_editor_free(st_editor *editor) {
    for (size_t i = 0; i < editor->history.count; i++)
        free(editor->history.items[i]);
    free(editor->history.items);
}
