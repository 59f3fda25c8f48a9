/* Where other ranks connect to this one, for a group or for a link. A caller says what it has come
 * for, and is kept until a thread here asks for just that; so either may be first. */
#pragma once

#include "base/text.h"

typedef struct st_door st_door;

typedef enum { ST_KNOCK_STAGE, ST_KNOCK_PIPELINE, ST_KNOCK_LINK } st_knock_purpose;

typedef struct {
    uint64_t ticket; /* of a link's lane */
    uint32_t purpose, caller_rank;
} st_knock;

st_door *st_door_open(st_error *error);
void st_door_close(st_door *door);
st_str st_door_address(const st_door *door);

/* Both give a connected stream socket, or -1, and any thread may call them. Waiting fails early
 * once `cancel_fd`, unless it is -1, is readable. */
int st_door_knock(st_str address, st_knock knock, double timeout_s, st_error *error);
int st_door_await(st_door *door, st_knock knock, int cancel_fd, double timeout_s, st_error *error);
