# Values for the prometheus-adapter Helm chart. They give Kubernetes the two metrics that the
# autoscalers of deploy/helm/stserve divide among their pods.
rules:
  external:
    - seriesQuery: stserve_waiting_prompt_tokens{namespace!=""}
      resources: {overrides: {namespace: {resource: namespace}}}
      name: {as: stserve_waiting_prompt_tokens}
      # The mean over a minute, since a queue of prompts comes and goes between two scrapes.
      metricsQuery: avg_over_time(sum(<<.Series>>{<<.LabelMatchers>>})[1m:5s])

    # The used blocks, counted in workers: two that are each 60% full make 1.2.
    - seriesQuery: stserve_kv_cache_usage_perc{namespace!=""}
      resources: {overrides: {namespace: {resource: namespace}}}
      name: {as: stserve_decode_cache_usage}
      metricsQuery: avg_over_time(sum(<<.Series>>{<<.LabelMatchers>>,role="decode"})[1m:5s])
