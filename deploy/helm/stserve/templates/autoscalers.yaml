{{- /* deploy/prometheus/adapter.yaml defines these metrics. Each is a sum over the workers. */}}
{{- $metrics := dict "prefill" "stserve_waiting_prompt_tokens" "decode" "stserve_decode_cache_usage" }}
{{- $targets := dict
  "prefill" (int .Values.prefill.autoscaling.waitingPromptTokens | toString)
  "decode" (printf "%dm" (mul .Values.decode.autoscaling.usedBlocksPercent 10)) }}
{{- range $role, $metric := $metrics }}
{{- $scaling := (get $.Values $role).autoscaling }}
{{- if $scaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels: {{- include "stserve.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}-{{ $role }}}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: {{ $metric }}
          selector:
            matchLabels: {app_kubernetes_io_instance: {{ quote $.Release.Name }}}
        target: {type: AverageValue, averageValue: {{ get $targets $role | quote }}}
  behavior:
    # A new worker takes a while to load, and one that leaves takes its cache with it.
    scaleUp:
      policies:
        - {type: Percent, value: 100, periodSeconds: 60}
    scaleDown:
      stabilizationWindowSeconds: 300
      policies:
        - {type: Pods, value: 1, periodSeconds: 60}
{{- end }}
{{- end }}
