/* The terminal, for the commands that take it over. It is given back as it was found, also when a
 * signal ends or suspends the program. */
#pragma once

#include <stdint.h>
#include <stdio.h>

/* Keys then come one at a time and are not echoed; Ctrl-C is still a signal. `on` is written to
 * `screen` now and after a suspension, and `off` undoes it. */
void st_terminal_enter(FILE *screen, const char *on, const char *off);
void st_terminal_leave(void);

typedef struct {
    uint32_t rows, columns;
} st_terminal_size;

/* 24 by 80 if the terminal does not say. */
st_terminal_size st_terminal_measure(FILE *screen);

/* How many columns a character that is no control takes. */
uint32_t st_terminal_width(uint32_t code_point);

/* A key is a character, or one of these. */
enum {
    ST_KEY_ESCAPE = 0x1B,
    ST_KEY_NONE = 0x110000, /* the time ran out, or the key means nothing here */
    ST_KEY_CLOSED,          /* the terminal has gone */
    ST_KEY_INTERRUPT,       /* stctl/interrupt.h has a signal */
    ST_KEY_RESIZED,
    ST_KEY_RESUMED, /* after a suspension, so others have written to the screen */
    ST_KEY_UP,
    ST_KEY_DOWN,
    ST_KEY_LEFT,
    ST_KEY_RIGHT,
    ST_KEY_WORD_LEFT,
    ST_KEY_WORD_RIGHT,
    ST_KEY_HOME,
    ST_KEY_END,
    ST_KEY_DELETE,
    ST_KEY_PAGE_UP,
    ST_KEY_PAGE_DOWN,
    ST_KEY_ALT_ENTER,
    ST_KEY_PASTE_BEGIN,
    ST_KEY_PASTE_END,
};

/* `timeout_s` may be INFINITY. If the standard input is no terminal, it only waits. */
uint32_t st_terminal_read_key(double timeout_s);
