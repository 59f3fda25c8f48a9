/* A worker from its loading to its end: one loop over the front, the device and its peers. */
#pragma once

#include "base/config.h"
#include "engine/front_socket.h"

/* True when it ends because the front has hung up. Otherwise it has told the front why. */
bool st_worker_run(st_front_socket *front, const st_config *config, st_worker_key key,
                   const st_cache_key *cache_key, const char *model_folder);
