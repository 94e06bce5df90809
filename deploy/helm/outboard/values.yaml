# A worker takes `defaults`, and over them whatever it sets here. Maps merge; lists replace.
workers:
  pytorch: {}
  tensorflow: {}
  tflite: {}
  caffe: {}

defaults:
  enabled: true
  replicas: 1

  image:
    # The image is REGISTRY/outboard-WORKER:TAG. With no registry, it must be on the node.
    registry: ""
    # Empty: the chart's appVersion. A CUDA variant adds "-cuda".
    tag: ""
    # A whole reference, perhaps with a digest, in place of the two above.
    reference: ""
    pullPolicy: IfNotPresent
    pullSecrets: []

  gpu:
    enabled: false
    count: 1
    # For MIG, a name such as nvidia.com/mig-1g.10gb.
    resource: nvidia.com/gpu
    # These three apply only to a worker that has a GPU.
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    nodeSelector: {}
    runtimeClassName: ""

  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 8Gi}
  # A worker keeps all its processes within the memory limit by itself. This also caps each one
  # at a part of it. 0: no cap.
  leaseMemoryPercent: 0
  # The disk space for uploads, in /tmp. The pod requests as much ephemeral-storage, unless
  # `resources` names that.
  scratchSize: 20Gi
  sharedMemorySize: 256Mi

  # How long a pod that is told to stop goes on serving its leases, and handing over its jobs.
  drainSeconds: 60
  # How long a pod may take to answer its first probe.
  startupSeconds: 300
  # Tell each lease its pod's address. Without it, a lease stays on the connection that opened it.
  advertise: true
  # Also serve published models over HTTP, at the worker's port plus 1000.
  http: true

  # Models to publish. `volume` is any volume source, such as {persistentVolumeClaim: {claimName: x}}.
  models:
    volume: {}
    subPath: ""

  # For clients outside the cluster.
  external:
    enabled: false
    type: LoadBalancer
    # With a domain, each replica also gets a load balancer of its own, named POD.DOMAIN.
    domain: ""
    annotations: {}
    sourceRanges: []
    # Without TLS the token crosses the network in the clear.
    allowPlaintext: false
    # Also expose the HTTP port.
    http: false

  # Off by default, because scaling down ends the leases of the replicas that go.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    metrics:
      - type: Resource
        resource:
          name: cpu
          target: {type: Utilization, averageUtilization: 80}
    behavior:
      scaleDown:
        stabilizationWindowSeconds: 900
        policies: [{type: Pods, value: 1, periodSeconds: 300}]

  disruptionBudget:
    enabled: true
    maxUnavailable: 1

  # More flags of `outboard serve`, such as ["--max-leases=16"].
  flags: []
  env: []

  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Empty: prefer a node for each replica.
  topologySpreadConstraints: []
  priorityClassName: ""
  # Empty: the account of store.workloadIdentity, or else the namespace's default.
  serviceAccountName: ""
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}

# Where published models are kept, for every replica of every worker: a bucket, or a shared volume.
# With neither, a model that a client publishes stays in one pod, and ends with it.
store:
  # s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX.
  url: ""
  # The bucket's other variables, such as {AWS_REGION: eu-west-1} or AWS_ENDPOINT_URL.
  env: {}
  # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secretName: ""
  # In place of a Secret, a service account that the cloud knows. It has the release's full name.
  workloadIdentity:
    enabled: false
    annotations: {}
    # For the account and its pods.
    labels: {}
  # Where the network policy lets workers reach the bucket, as a rule's `to`. Empty: any address.
  peers: []
  # Any volume that all pods can write, such as {persistentVolumeClaim: {claimName: x}}.
  volume: {}
  subPath: ""

# Lets the PyTorch worker download hf:NAME from the Hugging Face Hub.
hub:
  enabled: false
  # A Secret whose key "token" is the hub's, for private and gated models.
  secretName: ""
  # A mirror's URL. Empty: the hub itself.
  endpoint: ""
  # Where the network policy lets that worker reach it, as a rule's `to`. Empty: any address.
  peers: []
  # Any writable volume. Empty: each pod has its own cache, within its scratchSize.
  cacheVolume: {}

# Training jobs, on the PyTorch worker. With a store, they move between its replicas, and the
# network policy lets those reach each other.
jobs:
  # The most that one replica trains at once. 0: none.
  slots: 2
  # How long a replica may be silent before others take over its jobs.
  timeoutSeconds: 4

auth:
  # A Secret with the key "token". Empty: the chart makes one, and keeps it through upgrades.
  secretName: ""
  # A Secret whose key "token" admits a client to published models and nothing else.
  inferenceSecretName: ""
  # A Secret whose key "tokens.toml" holds named tokens. Running workers follow its changes.
  tokensSecretName: ""

tls:
  # A Secret with tls.crt and tls.key, for the names that clients dial.
  secretName: ""
  # Admit only clients with a certificate from the Secret's ca.crt.
  requireClientCertificate: false

# A worker with no GPU stays off nodes that have one of these labels, tainted or not.
# Empty it if every node has a GPU.
gpuNodeLabels:
  - nvidia.com/gpu.present
  - cloud.google.com/gke-accelerator
  - k8s.amazonaws.com/accelerator
  - karpenter.k8s.aws/instance-gpu-name
  - eks.amazonaws.com/instance-gpu-name
  - kubernetes.azure.com/accelerator

networkPolicy:
  enabled: true
  # Who may call the workers. A worker with `external.enabled` admits any address.
  clients:
    - podSelector: {}
  # Who may read their metrics.
  scrapers:
    - namespaceSelector: {}
  # A model is code, so a worker may open no connection but those for the store, the hub,
  # tracing and these.
  egress: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# The rules of alerts.yaml, as a PrometheusRule.
alerts:
  enabled: false
  labels: {}

# The Grafana dashboard, as a ConfigMap.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

tracing:
  # A collector of OTLP over HTTP, such as http://collector.observability:4318.
  endpoint: ""

logFormat: json
clusterDomain: cluster.local
fullnameOverride: ""
