{{/* What selects every pod of the release. */}}
{{- define "stserve.selector" -}}
app.kubernetes.io/name: stserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "stserve.labels" -}}
{{ include "stserve.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A label selector for the pods of both pools. */}}
{{- define "stserve.workers" -}}
matchLabels: {{- include "stserve.selector" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
{{- end }}
