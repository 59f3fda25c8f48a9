{{/*
The pod of the front or of a worker. Takes:
  root       the top context
  component  front, prefill or decode, which also names its values and its config file
  config     that file's text
  args       the container's arguments
  ports      its ports by name; "http" is the one that is probed
  keys       what it may read of the secret
  gpus       how many it needs
*/}}
{{- define "stserve.pod" -}}
{{- $values := .root.Values }}
{{- $own := get $values .component }}
{{- $secret := $values.secret.existing | default .root.Release.Name }}
{{- $resources := deepCopy $own.resources }}
{{- if .gpus }}
  {{- $_ := set $resources "limits" (set ($resources.limits | default dict) $values.gpuResource .gpus) }}
{{- end -}}
metadata:
  labels:
    {{- include "stserve.labels" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .component }}
  annotations: {{ merge (dict "checksum/config" (sha256sum .config)) $own.podAnnotations | toJson }}
spec:
  # SIGTERM drains for up to shutdown_timeout_s.
  {{- $drain := dig "shutdown_timeout_s" 30 (fromJson .config) }}
  terminationGracePeriodSeconds: {{ add (ceil (kindIs "invalid" $drain | ternary 30 $drain)) 15 }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- if and .gpus $values.runtimeClassName }}
  runtimeClassName: {{ toJson $values.runtimeClassName }}
  {{- end }}
  imagePullSecrets: {{ toJson $values.imagePullSecrets }}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  affinity: {{ toJson $own.affinity }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: stserve
      image: {{ required "set image to one built from deploy/Dockerfile" $values.image | toJson }}
      imagePullPolicy: {{ $values.imagePullPolicy }}
      command: [stserve]
      args: {{ toJson .args }}
      env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: HF_HOME, value: /models/huggingface}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ quote $secret }}, key: hf-token, optional: true}
        {{- if not .gpus }}
        # NVIDIA's images otherwise get every GPU of the node.
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        {{- end }}
        {{- range $values.env }}
        - {{ toJson . }}
        {{- end }}
      ports:
        {{- range $name, $port := .ports }}
        - {name: {{ $name }}, containerPort: {{ $port }}}
        {{- end }}
      # /health answers while the model downloads and loads, so no startup probe is needed.
      livenessProbe:
        httpGet: {path: /health, port: http}
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /ready, port: http}
        periodSeconds: 2
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      resources: {{ toJson $resources }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: config, mountPath: /etc/stserve, readOnly: true}
        - {name: secret, mountPath: /run/secrets/stserve, readOnly: true}
        - {name: models, mountPath: /models}
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: config
      configMap: {name: {{ quote .root.Release.Name }}}
    - name: secret
      secret:
        secretName: {{ quote $secret }}
        defaultMode: 288 # 0440
        items:
          {{- range .keys }}
          - {key: {{ . }}, path: {{ . }}}
          {{- end }}
    - {{ merge (dict "name" "models") ($values.modelVolume | default (dict "emptyDir" dict)) | toJson }}
    - {name: tmp, emptyDir: {}}
    # NCCL needs more shared memory than a container's 64 MiB.
    - {name: shm, emptyDir: {medium: Memory}}
{{- end }}
