# For `promtool test rules`. Each alert has series that must raise it and series that must not.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - name: a front that stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="stserve", instance="a"}', values: 1 1 0x10}
      - {series: 'up{job="stserve", instance="b"}', values: 1 0 1x10}
      - {series: 'up{job="node", instance="c"}', values: 0x12}
    alert_rule_test:
      - {alertname: StserveDown, eval_time: 3m}
      - alertname: StserveDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: stserve, instance: a}
            exp_annotations: &down {summary: "A front cannot be scraped, or none is found."}

  - name: a front whose pod is gone
    interval: 1m
    input_series:
      - {series: 'up{job="stserve"}', values: 1 1 stale}
    alert_rule_test:
      - alertname: StserveDown
        eval_time: 5m
        exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: *down}]

  - name: loading is no alarm, but never loading is
    interval: 1m
    input_series:
      - {series: 'stserve_ready{model_name="stuck"}', values: 0x20}
      - {series: 'stserve_ready{model_name="slow"}', values: 0x8 1x12}
      - {series: 'stserve_worker_up{worker="w0"}', values: 0x8 1x12}
      - {series: 'stserve_worker_up{worker="w1"}', values: 0x20}
    alert_rule_test:
      - {alertname: StserveNotReady, eval_time: 8m}
      - {alertname: StserveWorkerDown, eval_time: 8m}
      - alertname: StserveNotReady
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: stuck}
            exp_annotations:
              summary: No worker can serve stuck. See `stctl status` and the workers' logs.
      - alertname: StserveWorkerDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, worker: w1}
            exp_annotations: {summary: Worker w1 is down or still loading.}

  - name: an empty pool, but not in a cluster of `both` workers or one that is not ready
    interval: 1m
    input_series:
      - {series: 'stserve_ready{job="split"}', values: 1x12}
      - {series: 'stserve_workers{job="split", role="prefill", state="ready"}', values: 0x12}
      - {series: 'stserve_workers{job="split", role="decode", state="ready"}', values: 2x12}
      - {series: 'stserve_workers{job="split", role="decode", state="down"}', values: 0x12}
      - {series: 'stserve_workers{job="split", role="both", state="ready"}', values: 0x12}
      - {series: 'stserve_ready{job="single"}', values: 1x12}
      - {series: 'stserve_workers{job="single", role="prefill", state="ready"}', values: 0x12}
      - {series: 'stserve_workers{job="single", role="both", state="ready"}', values: 1x12}
      - {series: 'stserve_ready{job="loading"}', values: 0x12}
      - {series: 'stserve_workers{job="loading", role="prefill", state="ready"}', values: 0x12}
      - {series: 'stserve_workers{job="loading", role="both", state="ready"}', values: 0x12}
    alert_rule_test:
      - alertname: StservePoolEmpty
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: split, role: prefill, state: ready}
            exp_annotations:
              summary: No prefill worker is ready, so the other pool does both jobs.

  - name: many restarts, but not one
    interval: 1m
    input_series:
      - {series: 'stserve_worker_restarts_total{worker="w0"}', values: 0+1x15}
      - {series: 'stserve_worker_restarts_total{worker="w1"}', values: 7x7 8x8}
    alert_rule_test:
      - alertname: StserveWorkerRestarting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, worker: w0}
            exp_annotations: {summary: Worker w0 keeps restarting. The front's log says why.}

  - name: the server's failures, even a first burst, but not old ones or the clients' own
    interval: 1m
    input_series:
      - {series: 'stserve_request_failures_total{code="queue_full"}', values: _x9 500x10}
      - {series: 'stserve_request_failures_total{code="not_finite"}', values: 1x8 2x10}
      - {series: 'stserve_request_failures_total{code="queue_timeout"}', values: 4x20}
      - {series: 'stserve_request_failures_total{code="invalid_value"}', values: 1+5x20}
    alert_rule_test:
      - alertname: StserveRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, code: queue_full}
            exp_annotations: {summary: Requests are failing with queue_full.}
          - exp_labels: {severity: warning, code: not_finite}
            exp_annotations: {summary: Requests are failing with not_finite.}
      - {alertname: StserveRequestsFailing, eval_time: 18m}

  - name: a missed objective, but not on a handful of requests
    interval: 1m
    input_series:
      - {series: 'stserve_slo_requests_total{job="busy"}', values: 0+100x20}
      - {series: 'stserve_slo_met_total{job="busy", objective="ttft"}', values: 0+75x20}
      - {series: 'stserve_slo_met_total{job="busy", objective="tpot"}', values: 0+95x20}
      - {series: 'stserve_slo_met_total{job="busy", objective="both"}', values: 0+70x20}
      - {series: 'stserve_slo_requests_total{job="quiet"}', values: 0+1x20}
      - {series: 'stserve_slo_met_total{job="quiet", objective="ttft"}', values: 0x20}
    alert_rule_test:
      - alertname: StserveObjectiveMissed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: busy, objective: ttft}
            exp_annotations: {summary: Only 75% of requests meet the ttft objective.}

  - name: a pool that is full and preempts, but not one that is only full
    interval: 1m
    input_series:
      - {series: 'stserve_kv_cache_usage_perc{role="decode", worker="w0"}', values: 0.99x20}
      - {series: 'stserve_kv_cache_usage_perc{role="decode", worker="w1"}', values: 0.9x20}
      - {series: 'stserve_num_preemptions_total{role="decode", worker="w0"}', values: 0+3x20}
      - {series: 'stserve_kv_cache_usage_perc{role="both", worker="w2"}', values: 0.99x20}
      - {series: 'stserve_num_preemptions_total{role="both", worker="w2"}', values: 5x20}
    alert_rule_test:
      - alertname: StserveCacheFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, role: decode}
            exp_annotations:
              summary: The decode pool is full and preempts requests. Add workers to it.
