{{- range $role := list "prefill" "decode" }}
{{- $pool := get $.Values $role }}
{{- $args := list "worker"
  "--config" (printf "/etc/stserve/%s.json" $role)
  "--join" (printf "%s-cluster:7000" $.Release.Name)
  "--role" $role
  "--device" $.Values.device
  "--tensor-parallel" (int $pool.tensorParallel | toString)
  "--pipeline-parallel" (int $pool.pipelineParallel | toString)
  "--name" "$(POD_NAME)"
  "--advertise" "$(POD_IP)"
  "--health-port" "8001" }}
{{- $ranks := mul $pool.tensorParallel $pool.pipelineParallel }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels: {{- include "stserve.labels" $ | nindent 4 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  # Downloading and loading a large model can outlast the default of ten minutes.
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate:
      maxSurge: {{ int $pool.maxSurge }}
      maxUnavailable: {{ if $pool.maxSurge }}0{{ else }}1{{ end }}
  selector:
    matchLabels:
      {{- include "stserve.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    {{- include "stserve.pod" (dict
      "root" $
      "component" $role
      "config" (include "stserve.workerConfig" (dict "root" $ "role" $role))
      "args" $args
      "ports" (dict "http" 8001)
      "keys" (list "cluster-secret")
      "gpus" (eq $.Values.device "cuda" | ternary $ranks 0)) | nindent 4 }}
{{- end }}
---
# One budget for both pools, since either can do the other's job while a node is drained.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-workers
  labels: {{- include "stserve.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector: {{- include "stserve.workers" . | nindent 4 }}
