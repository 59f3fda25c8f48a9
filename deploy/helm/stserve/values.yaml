# Required: the image that you built from deploy/Dockerfile and pushed, with its tag.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Required: a name on the Hugging Face hub, or a folder under /models.
model: ""
# cuda, or cpu for a trial without GPUs.
device: cuda
gpuResource: nvidia.com/gpu
# For pods with GPUs, where NVIDIA's container runtime is not the nodes' default: usually nvidia.
runtimeClassName: ""

# Other keys of stserve's config file (docs/configuration.md), such as {slo: {tpot_ms: 25}}.
config: {}

# The volume at /models, which holds the hub's cache. With none, each new pod downloads the model
# again; {persistentVolumeClaim: {claimName: NAME}} shares one copy. On several nodes, the claim must
# be ReadWriteMany. User 10001 must be able to read it, and to write where it downloads.
modelVolume: {}

# For every container, in Kubernetes' own form: NCCL's variables, say.
env: []

secret:
  # Your own Secret, with the keys cluster-secret, admin-key, api-key and, if you need it, hf-token.
  # Without one, the first three are made at random and kept across upgrades.
  existing: ""
  # For gated models.
  hfToken: ""

# false lets anyone who can reach the service generate.
requireApiKey: true

service:
  type: ClusterIP
  port: 8000
  annotations: {}
# Where the front listens inside its pod; "::" in an IPv6 cluster.
listenAddress: 0.0.0.0

networkPolicy:
  enabled: true
  # Who may reach the front's HTTP port, as NetworkPolicy peers. Empty means anyone. Remember
  # Prometheus and your ingress controller.
  clients: []

# For the Prometheus Operator. The labels are those by which your Prometheus picks its monitors.
podMonitor:
  enabled: false
  labels: {}

front:
  resources:
    requests: {cpu: "1", memory: 2Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

prefill:
  # Unless autoscaling is enabled.
  replicas: 1
  # A pod is one worker, and asks for the product of these two in GPUs.
  tensorParallel: 1
  pipelineParallel: 1
  # Keys of the config file for this pool alone, such as {batch: {rows: 4096}}.
  config: {}
  autoscaling:
    # Needs Prometheus, and prometheus-adapter with deploy/prometheus/adapter.yaml.
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # For each worker. About half of what one reads within your TTFT objective.
    waitingPromptTokens: 8192
  # Spare pods during an upgrade. 0 needs no spare GPU; 1 never lowers the capacity.
  maxSurge: 0
  resources:
    requests: {cpu: "2", memory: 8Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# As for prefill, but for what it scales on.
decode:
  replicas: 1
  tensorParallel: 1
  pipelineParallel: 1
  config: {}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    usedBlocksPercent: 70
  maxSurge: 0
  resources:
    requests: {cpu: "2", memory: 8Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
