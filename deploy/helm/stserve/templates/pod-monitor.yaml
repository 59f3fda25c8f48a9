{{- if .Values.podMonitor.enabled }}
# The pod is scraped, not the service, which has no endpoint while the front is not ready.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- include "stserve.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "stserve.selector" . | nindent 6 }}
      app.kubernetes.io/component: front
  jobLabel: app.kubernetes.io/name
  podTargetLabels: [app.kubernetes.io/instance]
  podMetricsEndpoints:
    - {port: http, interval: 5s}
{{- end }}
