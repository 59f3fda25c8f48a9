#include "server/dashboard/dashboard.h"

#include "base/embed.h"
#include "base/memory.h"

ST_EMBED(INDEX_HTML, "server/dashboard/index.html");
ST_EMBED(ICON_SVG, "server/dashboard/icon.svg");
ST_EMBED(PAGE_CSS, "server/dashboard/page.css");
ST_EMBED(PANELS_CSS, "server/dashboard/panels.css");
ST_EMBED(MAIN_JS, "server/dashboard/main.js");
ST_EMBED(API_JS, "server/dashboard/api.js");
ST_EMBED(VIEW_JS, "server/dashboard/view.js");
ST_EMBED(CHARTS_JS, "server/dashboard/charts.js");
ST_EMBED(POOLS_JS, "server/dashboard/pools.js");
ST_EMBED(REQUESTS_JS, "server/dashboard/requests.js");
ST_EMBED(PROMPT_JS, "server/dashboard/prompt.js");

static const char STYLE[] = "text/css; charset=utf-8";
static const char SCRIPT[] = "text/javascript; charset=utf-8";

static const struct {
    const char *name, *type, *text;
} FILES[] = {
    {"index.html", "text/html; charset=utf-8", INDEX_HTML},
    {"icon.svg", "image/svg+xml", ICON_SVG},
    {"page.css", STYLE, PAGE_CSS},
    {"panels.css", STYLE, PANELS_CSS},
    {"main.js", SCRIPT, MAIN_JS},
    {"api.js", SCRIPT, API_JS},
    {"view.js", SCRIPT, VIEW_JS},
    {"charts.js", SCRIPT, CHARTS_JS},
    {"pools.js", SCRIPT, POOLS_JS},
    {"requests.js", SCRIPT, REQUESTS_JS},
    {"prompt.js", SCRIPT, PROMPT_JS},
};

/* The last two directives make it an error for a script to turn any string into markup. */
static const char POLICY[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

void st_dashboard_reply(st_http_exchange *exchange, st_str name) {
    for (size_t i = 0; i < ST_COUNT(FILES); i++) {
        if (!st_str_is(name, FILES[i].name))
            continue;
        st_http_add_header(exchange, "Content-Security-Policy", POLICY);
        st_http_add_header(exchange, "X-Content-Type-Options", "nosniff");
        st_http_add_header(exchange, "Cache-Control", "no-cache"); /* the server may be upgraded */
        st_http_reply(exchange, 200, FILES[i].type, st_str_from(FILES[i].text));
        return;
    }
    st_failure failure;
    st_failure_set(&failure, 404, "not_found", NULL, "the dashboard has no such file; it is at /");
    st_http_reply_failure(exchange, &failure);
}
