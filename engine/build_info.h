/* What `stserve --build-info` prints, and `stctl doctor` holds the machine against. */
#pragma once

#include "base/text.h"

/* One line of JSON. */
void st_build_info_write(st_buf *out);
