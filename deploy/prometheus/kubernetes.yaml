# For a Prometheus in Kubernetes without the Operator: add these to its config. The alerts and the
# autoscalers rely on the job's name and on the two labels.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: stserve
    scrape_interval: 5s
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: "app.kubernetes.io/name=stserve,app.kubernetes.io/component=front"}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance]
        target_label: app_kubernetes_io_instance
