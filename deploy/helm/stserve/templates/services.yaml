apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- include "stserve.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "stserve.selector" . | nindent 4 }}
    app.kubernetes.io/component: front
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-cluster
  labels: {{- include "stserve.labels" . | nindent 4 }}
spec:
  # The front is not ready until workers have joined it, which they do here.
  publishNotReadyAddresses: true
  selector:
    {{- include "stserve.selector" . | nindent 4 }}
    app.kubernetes.io/component: front
  ports:
    - {name: cluster, port: 7000, targetPort: cluster}
