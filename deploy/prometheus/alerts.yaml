# Alert rules for stserve. The scrape job's name must contain "stserve".
groups:
  - name: stserve
    rules:
      - alert: StserveDown
        expr: up{job=~".*stserve.*"} == 0 or absent(up{job=~".*stserve.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A front cannot be scraped, or none is found.

      - alert: StserveNotReady
        expr: stserve_ready == 0
        # Long enough for a large model to load.
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No worker can serve {{ $labels.model_name }}. See `stctl status` and the workers' logs.

      - alert: StservePoolEmpty
        expr: |
          stserve_workers{state="ready", role!="both"} == 0
          and ignoring (role, state) sum without (role, state) (stserve_workers{state="ready", role="both"}) == 0
          and ignoring (role, state) stserve_ready == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No {{ $labels.role }} worker is ready, so the other pool does both jobs.

      - alert: StserveWorkerDown
        expr: stserve_worker_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} is down or still loading.

      - alert: StserveWorkerRestarting
        expr: increase(stserve_worker_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} keeps restarting. The front's log says why.

      # increase() alone would miss failures from before the first scrape.
      - alert: StserveRequestsFailing
        expr: |
          increase(stserve_request_failures_total{code=~"queue_full|queue_timeout|not_finite|crashes_workers"}[5m]) > 0
          or (
            stserve_request_failures_total{code=~"queue_full|queue_timeout|not_finite|crashes_workers"} > 0
            unless stserve_request_failures_total offset 5m
          )
        labels: {severity: warning}
        annotations:
          summary: Requests are failing with {{ $labels.code }}.

      - alert: StserveObjectiveMissed
        expr: |
          rate(stserve_slo_met_total{objective!="both"}[10m])
            / ignoring (objective) group_left rate(stserve_slo_requests_total[10m]) < 0.9
          and ignoring (objective) increase(stserve_slo_requests_total[10m]) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of requests meet the {{ $labels.objective }} objective.

      - alert: StserveCacheFull
        expr: |
          avg without (worker) (stserve_kv_cache_usage_perc{role!="prefill"}) > 0.9
          and sum without (worker) (rate(stserve_num_preemptions_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} pool is full and preempts requests. Add workers to it.
