#include "stctl/terminal.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/utf8.h"
#include "stctl/interrupt.h"

enum { LONGEST_SEQUENCE = 32, REST_OF_KEY_MS = 100 };

/* There is one terminal, and signal handlers must reach it. */
static struct {
    int screen_fd;
    const char *on, *off;
    bool has_keys;
    struct termios found, raw;
    volatile sig_atomic_t entered, resized, resumed;
} terminal;

static void switch_to(const struct termios *mode, const char *sequence) {
    if (!terminal.entered)
        return;
    if (terminal.has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, mode);
    ssize_t written = write(terminal.screen_fd, sequence, strlen(sequence));
    (void)written; /* the terminal may have gone */
}

static void handle(int signal_number, void (*handler)(int)) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART | SA_NODEFER};
    sigaction(signal_number, &action, NULL);
}

/* Only a suspension comes back from raise. */
static void obey_signal(int signal_number) {
    int saved_errno = errno;
    switch_to(&terminal.found, terminal.off);
    handle(signal_number, SIG_DFL);
    raise(signal_number);
    handle(signal_number, obey_signal);
    switch_to(&terminal.raw, terminal.on);
    terminal.resumed = 1;
    errno = saved_errno;
}

static void note_resize(int signal_number) {
    (void)signal_number;
    terminal.resized = 1;
}

void st_terminal_enter(FILE *screen, const char *on, const char *off) {
    static const int SIGNALS[] = {SIGTSTP, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGABRT};
    fflush(screen);
    terminal.screen_fd = fileno(screen);
    terminal.on = on;
    terminal.off = off;
    terminal.has_keys = tcgetattr(STDIN_FILENO, &terminal.found) == 0;
    terminal.raw = terminal.found;
    terminal.raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO | IEXTEN);
    terminal.raw.c_iflag &= ~(tcflag_t)ICRNL;
    terminal.raw.c_cc[VMIN] = 1;
    terminal.raw.c_cc[VTIME] = 0;
    terminal.entered = 1;
    for (size_t i = 0; i < ST_COUNT(SIGNALS); i++)
        handle(SIGNALS[i], obey_signal);
    handle(SIGWINCH, note_resize);
    switch_to(&terminal.raw, on);
}

void st_terminal_leave(void) {
    fflush(NULL);
    switch_to(&terminal.found, terminal.off);
    terminal.entered = 0;
}

st_terminal_size st_terminal_measure(FILE *screen) {
    struct winsize size;
    if (ioctl(fileno(screen), TIOCGWINSZ, &size) != 0 || size.ws_row == 0 || size.ws_col == 0)
        return (st_terminal_size){24, 80};
    return (st_terminal_size){size.ws_row, size.ws_col};
}

uint32_t st_terminal_width(uint32_t code_point) {
    return (uint32_t)utf8proc_charwidth((utf8proc_int32_t)code_point);
}

static bool read_following_byte(char *byte) {
    struct pollfd keys = {.fd = STDIN_FILENO, .events = POLLIN};
    return poll(&keys, 1, REST_OF_KEY_MS) > 0 && read(STDIN_FILENO, byte, 1) == 1;
}

static uint32_t read_sequence(void) {
    static const struct {
        const char *bytes;
        uint32_t key;
    } KEYS[] = {
        {"[A", ST_KEY_UP},
        {"[B", ST_KEY_DOWN},
        {"[C", ST_KEY_RIGHT},
        {"[D", ST_KEY_LEFT},
        {"[H", ST_KEY_HOME},
        {"[1~", ST_KEY_HOME},
        {"[7~", ST_KEY_HOME},
        {"[F", ST_KEY_END},
        {"[4~", ST_KEY_END},
        {"[8~", ST_KEY_END},
        {"[3~", ST_KEY_DELETE},
        {"[5~", ST_KEY_PAGE_UP},
        {"[6~", ST_KEY_PAGE_DOWN},
        {"b", ST_KEY_WORD_LEFT},
        {"[1;5D", ST_KEY_WORD_LEFT},
        {"[1;3D", ST_KEY_WORD_LEFT},
        {"f", ST_KEY_WORD_RIGHT},
        {"[1;5C", ST_KEY_WORD_RIGHT},
        {"[1;3C", ST_KEY_WORD_RIGHT},
        {"\r", ST_KEY_ALT_ENTER},
        {"[200~", ST_KEY_PASTE_BEGIN},
        {"[201~", ST_KEY_PASTE_END},
    };
    char bytes[LONGEST_SEQUENCE] = {0};
    if (!read_following_byte(bytes))
        return ST_KEY_ESCAPE;
    if (bytes[0] == 'O') /* the same keys, in the keypad's other mode */
        bytes[0] = '[';
    for (size_t i = 1; bytes[0] == '[' && i + 1 < sizeof bytes; i++)
        if (!read_following_byte(&bytes[i]) || bytes[i] >= '@')
            break;
    for (size_t i = 0; i < ST_COUNT(KEYS); i++)
        if (strcmp(bytes, KEYS[i].bytes) == 0)
            return KEYS[i].key;
    return ST_KEY_NONE;
}

static uint32_t read_waiting_key(void) {
    char bytes[4];
    ssize_t got = read(STDIN_FILENO, bytes, 1);
    if (got != 1)
        return got < 0 && (errno == EINTR || errno == EAGAIN) ? ST_KEY_NONE : ST_KEY_CLOSED;
    if (bytes[0] == ST_KEY_ESCAPE)
        return read_sequence();
    st_str so_far = {bytes, 1};
    while (st_utf8_next(so_far).status == ST_UTF8_TRUNCATED &&
           read_following_byte(&bytes[so_far.length]))
        so_far.length++;
    return st_utf8_next(so_far).code_point;
}

static uint32_t take_signal(void) {
    if (st_interrupt_pending())
        return ST_KEY_INTERRUPT;
    uint32_t key = terminal.resumed ? ST_KEY_RESUMED : ST_KEY_RESIZED;
    bool came = terminal.resumed || terminal.resized;
    terminal.resumed = terminal.resized = 0;
    return came ? key : ST_KEY_NONE;
}

/* Signals are held from the look at their flags until the wait begins, so none is slept through. */
uint32_t st_terminal_read_key(double timeout_s) {
    sigset_t all, usual;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &usual);
    uint32_t key = take_signal();
    struct pollfd keys = {.fd = terminal.has_keys ? STDIN_FILENO : -1, .events = POLLIN};
    double whole_s = 0, part_s = modf(fmin(fmax(timeout_s, 0), INT32_MAX), &whole_s);
    struct timespec timeout = {(time_t)whole_s, (long)(part_s * 1e9)};
    bool waiting = key == ST_KEY_NONE && ppoll(&keys, 1, &timeout, &usual) > 0;
    if (key == ST_KEY_NONE && !waiting)
        key = take_signal();
    sigprocmask(SIG_SETMASK, &usual, NULL);
    return waiting ? read_waiting_key() : key;
}
