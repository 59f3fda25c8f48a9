{{- $keys := list "cluster-secret" "admin-key" }}
{{- if .Values.requireApiKey }}
  {{- $keys = append $keys "api-key" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-front
  labels: {{- include "stserve.labels" . | nindent 4 }}
spec:
  # A worker belongs to one front, so a second would never become ready.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "stserve.selector" . | nindent 6 }}
      app.kubernetes.io/component: front
  template:
    {{- include "stserve.pod" (dict
      "root" .
      "component" "front"
      "config" (include "stserve.frontConfig" .)
      "args" (list "--config" "/etc/stserve/front.json")
      "ports" (dict "http" 8000 "cluster" 7000)
      "keys" $keys
      "gpus" 0) | nindent 4 }}
