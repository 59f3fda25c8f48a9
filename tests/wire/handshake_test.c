#include <criterion/criterion.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"
#include "wire/handshake.h"

enum { SENT_BYTES = sizeof(st_handshake_greeting) + sizeof(st_secret), INTACT = -1 };

typedef struct {
    st_handshake handshake;
    st_buf sent;
    size_t delivered;
    bool failed;
} end;

static const st_secret SECRET = {{1, 2, 3}};

static void deliver(end *from, end *to, uint64_t random, int spoilt_bit) {
    size_t length = ST_MIN(from->sent.length - from->delivered, 1 + random % SENT_BYTES);
    length = to->failed ? 0 : ST_MIN(length, st_handshake_wanted(&to->handshake));
    char bytes[SENT_BYTES];
    memcpy(bytes, from->sent.data, from->sent.length);
    if (spoilt_bit != INTACT)
        bytes[spoilt_bit / 8] = (char)(bytes[spoilt_bit / 8] ^ 1 << spoilt_bit % 8);
    st_error error;
    to->failed |=
        !st_handshake_feed(&to->handshake, bytes + from->delivered, length, &to->sent, &error);
    from->delivered += length;
}

/* The bytes travel in random pieces, and one bit from each end may be flipped. */
static void shake(end *dialler, end *listener, uint64_t seed, int diallers_bit, int listeners_bit) {
    *dialler = *listener = (end){0};
    st_handshake_begin(&dialler->handshake, &SECRET, true, &dialler->sent);
    st_handshake_begin(&listener->handshake, &SECRET, false, &listener->sent);
    for (uint64_t turn = 0; turn < 4ULL * SENT_BYTES; turn += 2) {
        deliver(dialler, listener, st_random_bits(seed, turn), diallers_bit);
        deliver(listener, dialler, st_random_bits(seed, turn + 1), listeners_bit);
    }
    st_buf_free(&dialler->sent);
    st_buf_free(&listener->sent);
}

static bool trusts(const end *self) {
    return !self->failed && st_handshake_wanted(&self->handshake) == 0;
}

Test(handshake, both_ends_agree_on_a_mask_that_no_other_connection_has) {
    const st_cache_key key = {{7}};
    st_cache_key last = key;
    for (uint64_t seed = 0; seed < 50; seed++) {
        end dialler, listener;
        shake(&dialler, &listener, seed, INTACT, INTACT);
        cr_assert(trusts(&dialler) && trusts(&listener));
        st_cache_key masked = st_handshake_mask(&listener.handshake, key);
        cr_assert_arr_eq(st_handshake_mask(&dialler.handshake, masked).bytes, key.bytes,
                         sizeof key);
        cr_assert_arr_neq(masked.bytes, last.bytes, sizeof key);
        last = masked;
    }
}

Test(handshake, any_changed_bit_is_noticed) {
    for (int bit = 0; bit < 8 * SENT_BYTES; bit++) {
        end dialler, listener;
        shake(&dialler, &listener, (uint64_t)bit, bit, INTACT);
        cr_assert(!trusts(&listener) && !trusts(&dialler), "the dialler's bit %d", bit);
        shake(&dialler, &listener, (uint64_t)bit, INTACT, bit);
        cr_assert(!trusts(&dialler), "the listener's bit %d", bit);
    }
}
