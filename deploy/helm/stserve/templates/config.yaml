apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- include "stserve.labels" . | nindent 4 }}
data:
  front.json: {{ include "stserve.frontConfig" . | quote }}
  prefill.json: {{ include "stserve.workerConfig" (dict "root" . "role" "prefill") | quote }}
  decode.json: {{ include "stserve.workerConfig" (dict "root" . "role" "decode") | quote }}
