/* A worker's role. It is only a scheduling policy: every worker can run any step. */
#pragma once

typedef enum { ST_ROLE_PREFILL, ST_ROLE_DECODE, ST_ROLE_BOTH } st_role;

static inline const char *st_role_name(st_role role) {
    return role == ST_ROLE_PREFILL ? "prefill" : role == ST_ROLE_DECODE ? "decode" : "both";
}
