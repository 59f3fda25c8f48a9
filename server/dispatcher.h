/* Runs requests on workers. The sequence table decides; this turns its orders into messages, and
 * workers' reports into tokens for each request's listener. */
#pragma once

#include "base/config.h"
#include "server/request.h"
#include "server/served_model.h"

typedef struct st_dispatcher st_dispatcher;

/* `send` must not call back into the dispatcher. */
typedef struct {
    void (*send)(void *context, uint32_t worker, const st_message *message);
    void *context;
} st_worker_sender;

st_dispatcher *st_dispatcher_create(const st_config *config, const st_served_model *served,
                                    st_worker_sender sender);
void st_dispatcher_free(st_dispatcher *dispatcher);

/* Opens a valid request and starts it, unless the queue is full. The caller still owns it, and
 * cancels it before freeing it. Its listener is not called from in here. */
bool st_dispatcher_submit(st_dispatcher *dispatcher, st_request *request, st_failure *failure);
/* Stops whatever part of the request still runs. */
void st_dispatcher_cancel(st_dispatcher *dispatcher, const st_request *request);
/* Fails the requests that have been queued for too long. */
void st_dispatcher_check_time(st_dispatcher *dispatcher);
void st_dispatcher_fail_all(st_dispatcher *dispatcher, const st_failure *failure);

bool st_dispatcher_has_workers(const st_dispatcher *dispatcher);

void st_dispatcher_worker_up(st_dispatcher *dispatcher, st_worker_key worker, st_role role);
void st_dispatcher_worker_down(st_dispatcher *dispatcher, uint32_t worker);
void st_dispatcher_set_link(st_dispatcher *dispatcher, uint32_t from, uint32_t to, bool up);
void st_dispatcher_report(st_dispatcher *dispatcher, uint32_t worker,
                          const st_report_message *report);
