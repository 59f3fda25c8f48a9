#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/utf8.h"

static const st_json_options STRICT = {0}, RELAXED = {.relaxed = true, .unique_keys = true};

static st_json *parsed(const char *text, st_json_options options) {
    st_error error;
    st_json *root = st_json_parse(st_str_from(text), options, &error);
    cr_assert_not_null(root, "%s: %s", text, error.message);
    return root;
}

static void expect_refused(const char *text, st_json_options options, const char *words) {
    st_error error;
    cr_assert_null(st_json_parse(st_str_from(text), options, &error), "%s was accepted", text);
    cr_expect_not_null(strstr(error.message, words), "%s gave: %s", text, error.message);
}

static void expect_string(const char *text, st_str expected) {
    st_json *root = parsed(text, STRICT);
    st_str actual = {0};
    cr_expect(st_json_string(root, &actual) && st_str_equal(actual, expected), "%s", text);
    st_json_free(root);
}

Test(json, refuses_what_the_grammar_does_not_allow) {
    static const char *const TEXTS[] = {"",
                                        " ",
                                        "{",
                                        "[1,]",
                                        "{\"a\":1,}",
                                        "[,]",
                                        "[1 2]",
                                        "{\"a\" 1}",
                                        "{a:1}",
                                        "'a'",
                                        "01",
                                        "1.",
                                        ".5",
                                        "+1",
                                        "-",
                                        "1e",
                                        "0x1",
                                        "1e999",
                                        "NaN",
                                        "Infinity",
                                        "nul",
                                        "True",
                                        "truex",
                                        "{} x",
                                        "[1]]",
                                        "\"a",
                                        "\"\\x\"",
                                        "\"\\u12\"",
                                        "\"\\",
                                        "\"a\nb\"",
                                        "\"\t\"",
                                        "1 // c",
                                        "/**/1",
                                        "\"\xC0\x80\"",
                                        "\"\xED\xA0\x80\"",
                                        "\"\xF4\x90\x80\x80\"",
                                        "\"\xE2\x82\"",
                                        "\"\x80\""};
    for (size_t i = 0; i < ST_COUNT(TEXTS); i++)
        expect_refused(TEXTS[i], STRICT, "line 1, column");
}

Test(json, an_error_gives_its_line_and_its_column_in_characters) {
    expect_refused("{\r\n \"é€\": tru}", STRICT, "line 2, column 8: expected a JSON value");
    expect_refused("{\"a\": 1,\n\"b\": 2,\n \"\\u0061\": 3}", RELAXED,
                   "line 3, column 2: the key \"a\" is repeated");
    expect_refused("{\"\": 1, \"\": 2}", RELAXED, "line 1, column 9: the key \"\" is repeated");
    expect_refused("1 /* open", RELAXED, "never closed");
}

Test(json, strings_keep_nuls_and_mend_lone_surrogates) {
    expect_string("\"\"", ST_STR(""));
    expect_string("\"a\\u0000b\"", ST_STR("a\0b"));
    expect_string("\"\\ud83d\\uDE00\"", ST_STR("😀"));
    expect_string("\"\\ud83d\\u0041\\ude00\"", ST_STR("\uFFFDA\uFFFD"));
    expect_string("\xEF\xBB\xBF\"\\\"\\\\\\/\\b\\f\\n\\r\\t\"", ST_STR("\"\\/\b\f\n\r\t"));
}

Test(json, keys_are_exact_and_the_last_repeat_wins) {
    st_json *root = parsed("{\"a\":1,\"A\":2,\"a\\u0000\":3,\"a\":4,\"\":5,\"n\":null}", STRICT);
    int64_t value = 0;
    cr_expect(st_json_integer(st_json_get(root, "a"), &value) && value == 4);
    cr_expect(st_json_integer(st_json_get(root, ""), &value) && value == 5);
    cr_expect_null(st_json_get(root, "n"));
    cr_expect_null(st_json_get(st_json_get(root, "absent"), "a"));
    cr_expect_eq(st_json_count(root), 6);
    st_json_free(root);
}

Test(json, integers_are_exact_in_64_bits) {
    static const struct {
        const char *text;
        bool whole;
        int64_t value;
    } CASES[] = {
        {"9007199254740993", true, 9007199254740993},
        {"9223372036854775807", true, INT64_MAX},
        {"-9223372036854775808", true, INT64_MIN},
        {"3.0", true, 3},
        {"1.5e1", true, 15},
        {"1200e-2", true, 12},
        {"-0", true, 0},
        {"0e99999999999999999999", true, 0},
        {"9223372036854775808", false, 0},
        {"-9223372036854775809", false, 0},
        {"1e19", false, 0},
        {"1.0000000000000000001", false, 0},
        {"1e-400", false, 0},
        {"\"1\"", false, 0},
    };
    for (size_t i = 0; i < ST_COUNT(CASES); i++) {
        st_json *root = parsed(CASES[i].text, STRICT);
        int64_t value = 0;
        cr_expect_eq(st_json_integer(root, &value), CASES[i].whole, "%s", CASES[i].text);
        cr_expect_eq(value, CASES[i].value, "%s", CASES[i].text);
        st_json_free(root);
    }
}

Test(json, relaxed_text_may_have_comments_and_trailing_commas) {
    st_json *root = parsed("// a\r\n{\"u\": /* b */ \"x//y\", \"l\": [1, 2,], // c\n}", RELAXED);
    st_str text = {0};
    cr_expect(st_json_string(st_json_get(root, "u"), &text) && st_str_is(text, "x//y"));
    cr_expect_eq(st_json_count(st_json_get(root, "l")), 2);
    st_json_free(root);
    expect_refused("[1,,]", RELAXED, "expected a JSON value");
}

Test(json, depth_and_count_are_bounded_exactly) {
    st_json_free(parsed("[[[1]]]", (st_json_options){.max_depth = 3, .max_elements = 4}));
    expect_refused("[[[1]]]", (st_json_options){.max_depth = 2}, "more than 2 deep");
    expect_refused("[[[1]]]", (st_json_options){.max_elements = 3}, "more than 3 values");
    char *deep = memset(st_alloc(1000001, 1), '[', 1000000);
    st_error error;
    cr_expect_null(st_json_parse(st_str_from(deep), STRICT, &error));
    free(deep);
}

Test(json, written_numbers_read_back_the_same) {
    for (uint64_t i = 0; i < 5000; i++) {
        union {
            uint64_t bits;
            double wide;
            float narrow;
        } drawn = {st_random_bits(1, i)};
        st_buf wide = {0}, narrow = {0};
        st_json_write_double(&wide, drawn.wide);
        st_json_write_float(&narrow, drawn.narrow);
        st_json *root = parsed(wide.data, STRICT);
        double value = 0;
        cr_assert_eq(st_json_number(root, &value), isfinite(drawn.wide) != 0);
        cr_assert(!isfinite(drawn.wide) || value == drawn.wide, "%s", wide.data);
        cr_assert(isfinite(drawn.narrow) ? (float)strtod(narrow.data, NULL) == drawn.narrow
                                         : strcmp(narrow.data, "null") == 0);
        st_json_free(root);
        st_buf_free(&wide);
        st_buf_free(&narrow);
    }
}

Test(json, any_bytes_are_written_as_a_valid_string_and_valid_ones_come_back) {
    for (uint64_t seed = 0; seed < 2000; seed++) {
        st_buf text = {0}, written = {0};
        for (uint64_t i = 0; i < seed % 12; i++) {
            uint64_t bits = st_random_bits(seed, i);
            if (seed % 2)
                st_buf_append(&text, &bits, 1);
            else
                st_utf8_append(&text, (uint32_t)(bits >> 8) % (bits & 1 ? 0xA0 : 0xD800));
        }
        st_json_write_string(&written, st_buf_str(&text));
        st_json_free(parsed(written.data, STRICT));
        if (st_utf8_valid_length(st_buf_str(&text)) == text.length)
            expect_string(written.data, st_buf_str(&text));
        st_buf_free(&text);
        st_buf_free(&written);
    }
}

/* Each is copied to a block of its exact size, so that the sanitizers see a read past its end. */
Test(json, damaged_text_is_parsed_or_refused_with_a_place) {
    const st_str whole =
        ST_STR("{\"a\":[1,-2.5e3,true,null],/*c*/\"é\\n\":{\"b\":\"\\ud83d\\ude00\"}}");
    for (uint64_t seed = 0; seed < 20000; seed++) {
        size_t length = seed % 2 ? whole.length : 1 + st_random_bits(seed, 0) % whole.length;
        char *text = st_copy(whole.data, length, 1);
        text[st_random_bits(seed, 1) % length] = whole.data[st_random_bits(seed, 2) % whole.length];
        st_error error;
        st_json *root = st_json_parse((st_str){text, length}, RELAXED, &error);
        cr_assert(root || strncmp(error.message, "line 1, column ", 15) == 0);
        st_json_free(root);
        free(text);
    }
}

static void collect_item(void *written, const st_json *array, const st_json *item) {
    st_str text = ST_STR("?");
    st_json_string(st_json_first(item) ? st_json_first(item) : item, &text);
    st_buf_append_str(written, text);
    cr_expect_eq(st_json_count(array), 0);
}

Test(json, the_items_of_a_streamed_array_are_handed_over_and_not_kept) {
    st_buf written = {0};
    st_json_options options = {.streamed_key = "s", .take = collect_item, .context = &written};
    st_json *root =
        parsed("{\"s\":[\"a\",{\"s\":\"b\"},[\"c\"],1],\"t\":[{\"s\":{\"u\":2}},[3]]}", options);
    cr_expect_str_eq(written.data, "abc?");
    cr_expect_eq(st_json_count(st_json_get(root, "s")), 0);
    const st_json *kept = st_json_first(st_json_get(root, "t"));
    cr_expect(st_json_get(st_json_get(kept, "s"), "u") && st_json_count(st_json_next(kept)) == 1);
    st_json_free(root);
    expect_refused("{\"s\":[[1,]]}", options, "expected a JSON value");
    st_buf_free(&written);
}
