#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <string.h>

#include "base/log.h"

static const char FORGERY[] = "x\n{\"a\"}\r\x1b[2J\xc2\x9b\xff\x9b\xc3\xa9\xe2\x82";

/* All that was logged must be one line, with this end. */
static void expect_line(const char *end) {
    char line[256] = "";
    fclose(stderr);
    size_t length = fread(line, 1, sizeof line - 1, cr_get_redirected_stderr());
    cr_assert_gt(length, strlen(end));
    cr_expect_str_eq(line + length - strlen(end), end);
    cr_expect_eq(strchr(line, '\n'), line + length - 1);
}

Test(log, no_text_can_forge_a_line, .init = cr_redirect_stderr) {
    st_log(ST_LOG_DEBUG, "dropped");
    st_log_request(ST_LOG_INFO, "0f", "%s", FORGERY);
    expect_line(
        "Z info front: request 0f x\\x0a{\"a\"}\\x0d\\x1b[2J\\u009b\\xff\\x9b\xc3\xa9\\xe2\\x82\n");
}

Test(log, nor_break_json, .init = cr_redirect_stderr) {
    st_log_configure(ST_LOG_JSON, ST_LOG_INFO);
    st_log_field fields[] = {{"none", .text = ""}, {"some", .number = 0}, {0}};
    st_log_fields(ST_LOG_ERROR, fields, "a\n\"\xff");
    expect_line("\"source\":\"front\",\"message\":\"a\\n\\\"\xef\xbf\xbd\",\"some\":0}\n");
}
