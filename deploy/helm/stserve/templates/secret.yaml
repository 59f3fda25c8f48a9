{{- if not .Values.secret.existing }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace .Release.Name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- include "stserve.labels" . | nindent 4 }}
data:
  {{- range list "cluster-secret" "admin-key" "api-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
  {{- with .Values.secret.hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
{{- else if .Values.secret.hfToken }}
{{- fail "secret.hfToken cannot be added to secret.existing; put it there yourself, as hf-token" }}
{{- end }}
