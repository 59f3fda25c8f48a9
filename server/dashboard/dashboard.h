/* The dashboard's files, which are part of the program. They hold no data: the page asks for that
 * through the API, with a key if the server wants one. */
#pragma once

#include "server/http/http.h"

/* Answers with the file of that name, such as "index.html", or with 404. */
void st_dashboard_reply(st_http_exchange *exchange, st_str name);
