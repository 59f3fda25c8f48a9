{{/*
The config files, as JSON. Text that users type reaches stserve only through them, and never
through a container's arguments, in which Kubernetes would expand $(NAME).
*/}}

{{/* Refuses the keys that the chart sets itself. Takes `config`, and the value's name as `where`. */}}
{{- define "stserve.checkConfig" -}}
{{- $instead := dict
  "model" "model"
  "device" "device"
  "workers" "prefill.replicas and decode.replicas"
  "rebalancer" "prefill.autoscaling and decode.autoscaling"
  "tensor_parallel" "a pool's tensorParallel"
  "pipeline_parallel" "a pool's pipelineParallel"
  "listen" "service.port and listenAddress"
  "cluster" "secret.existing" }}
{{- range $key, $value := $instead }}
  {{- if hasKey $.config $key }}
    {{- fail (printf "%s.%s is set by the chart; use %s instead" $.where $key $value) }}
  {{- end }}
{{- end }}
{{- range $key := list "api_key_file" "admin_key_file" }}
  {{- if hasKey ($.config.auth | default dict) $key }}
    {{- fail (printf "%s.auth.%s is set by the chart; use secret.existing instead" $.where $key) }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
`helm --set` passes a fraction, such as 0.8, as text. This makes numbers of those in `config`, under
the keys that hold no text.
*/}}
{{- define "stserve.mendFractions" -}}
{{- $numeric := list "cache" "slo" "limits" "rebalancer" "shutdown_timeout_s" }}
{{- range $key, $value := .config }}
  {{- if or $.inside (has $key $numeric) }}
    {{- if kindIs "map" $value }}
      {{- include "stserve.mendFractions" (dict "config" $value "inside" true) }}
    {{- else if regexMatch "^[0-9]*[.][0-9]+$" (toString $value) }}
      {{- $_ := set $.config $key (float64 $value) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "stserve.sharedConfig" -}}
{{- include "stserve.checkConfig" (dict "config" .Values.config "where" "config") }}
{{- $model := required "set model to a hub name, or to a folder under /models" .Values.model }}
{{- $cluster := dict "secret_file" "/run/secrets/stserve/cluster-secret" }}
{{- $config := merge (dict "model" $model "cluster" $cluster) (deepCopy .Values.config) }}
{{- include "stserve.mendFractions" (dict "config" $config) }}
{{- toJson $config }}
{{- end }}

{{- define "stserve.frontConfig" -}}
{{- $config := include "stserve.sharedConfig" . | fromJson }}
{{- $auth := set ($config.auth | default dict) "admin_key_file" "/run/secrets/stserve/admin-key" }}
{{- if .Values.requireApiKey }}
  {{- $_ := set $auth "api_key_file" "/run/secrets/stserve/api-key" }}
{{- end }}
{{- $_ := set $config "auth" $auth }}
{{- $_ = set $config "workers" list }}
{{- $_ = set $config "listen" (dict "host" .Values.listenAddress "port" 8000) }}
{{- $host := eq .Values.listenAddress "::" | ternary "[::]" .Values.listenAddress }}
{{- $_ = set $config.cluster "listen" (printf "%s:7000" $host) }}
{{- toPrettyJson $config }}
{{- end }}

{{/* Takes the top context as `root`, and `role`. */}}
{{- define "stserve.workerConfig" -}}
{{- $own := deepCopy (get .root.Values .role).config }}
{{- include "stserve.mendFractions" (dict "config" $own) }}
{{- include "stserve.checkConfig" (dict "config" $own "where" (printf "%s.config" .role)) }}
{{- mergeOverwrite (include "stserve.sharedConfig" .root | fromJson) $own | toPrettyJson }}
{{- end }}
