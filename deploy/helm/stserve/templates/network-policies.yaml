{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-front
  labels: {{- include "stserve.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stserve.selector" . | nindent 6 }}
      app.kubernetes.io/component: front
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: 7000}]
      from:
        - podSelector: {{- include "stserve.workers" . | nindent 12 }}
---
# Workers and NCCL listen for each other on any port. Nothing else, the front included, calls them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-workers
  labels: {{- include "stserve.labels" . | nindent 4 }}
spec:
  podSelector: {{- include "stserve.workers" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{- include "stserve.workers" . | nindent 12 }}
{{- end }}
