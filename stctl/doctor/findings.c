#include "stctl/doctor/findings.h"

#include <stdarg.h>
#include <stdio.h>

void st_findings_add(st_findings *findings, const char *check, st_verdict verdict,
                     const char *remedy, const char *format, ...) {
    ST_ASSERT(findings->count < ST_MAX_FINDINGS);
    st_finding *finding = &findings->items[findings->count];
    *finding = (st_finding){.verdict = verdict, .remedy = verdict == ST_CHECK_OK ? NULL : remedy};
    snprintf(finding->check, sizeof finding->check, "%s", check);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding->detail, sizeof finding->detail, format, arguments);
    va_end(arguments);
    findings->count++;
}
