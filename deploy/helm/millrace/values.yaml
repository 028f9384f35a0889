# A service runs REPOSITORY:TAG-api, -gpu or -cpu, after the Dockerfile's targets. None is
# published: docs/deploy.md says how to build and push them.
image:
  repository: millrace
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Secrets that you have made, by name.
secrets:
  # With the keys token, worker_secret, redis_password and, for a sandbox, sandbox_secret.
  # Otherwise the chart makes these once.
  existing: ""
  # With the key `token`, which every service gets as HF_TOKEN.
  hub: ""
  # Rollout workers get each key NAME as MILLRACE_SECRET_NAME, for jobs that name it.
  jobs: ""

# The jobs' folder, which the api and the learner share. With ReadWriteOnce they keep to one node,
# so a learner over several hosts needs ReadWriteMany. The claim outlives the release.
storage:
  existingClaim: ""
  accessMode: ReadWriteOnce
  className: "" # the cluster's default
  size: 500Gi

# A claim that every node can mount, for downloaded models. Otherwise each pod has its own cache.
cache:
  existingClaim: ""

# A claim that every node can mount, with your own models. It is /models, read-only.
models:
  existingClaim: ""

# Further variables for every Millrace service.
env: {}

gpuResource: nvidia.com/gpu

# Each service also takes image, env, nodeSelector, tolerations, affinity, priorityClassName,
# runtimeClassName, seccompProfile, podAnnotations, volumes and volumeMounts.
# With `gpus: 0` a worker computes on the CPU.
api:
  resources:
    requests: {cpu: 500m, memory: 2Gi}

learner:
  hosts: 1
  gpus: 1 # on each host, with a rank on each
  graceSeconds: 900 # for its checkpoint
  sharedMemory: 16Gi
  resources:
    requests: {cpu: 4, memory: 16Gi}

rollout:
  replicas: 1
  gpus: 1 # more are for a job's rollout.tensor_parallel
  graceSeconds: 120
  sharedMemory: 16Gi
  resources:
    requests: {cpu: 4, memory: 16Gi}
  # Needs an adapter that serves millrace_backlog_groups as an external metric.
  autoscaling:
    enabled: false
    maxReplicas: 4 # `replicas` is the least
    groupsPerReplica: 32

# For the teachers that name no pool. Set replicas to 0 if no job has one.
teacher:
  replicas: 1
  gpus: 1
  graceSeconds: 120
  sharedMemory: 16Gi
  resources:
    requests: {cpu: 2, memory: 16Gi}

# Each pool by its name, with the settings of `teacher` that it replaces. It has one replica
# unless it says otherwise.
teacherPools: {}

# For the `code` reward and the `python` tool. With no replicas, such jobs are refused. It makes user
# namespaces, which the usual seccomp profile forbids: give it a runtime such as gVisor's, or a
# seccompProfile that allows them.
sandbox:
  replicas: 0
  runtimeClassName: ""
  resources:
    requests: {cpu: 2, memory: 2Gi}
    limits: {memory: 8Gi}

redis:
  # An external Redis 7 or newer, such as rediss://redis.example.com:6379, replaces the bundled one.
  url: ""
  passwordSecret: "" # for `url`: a Secret with the key `password`
  image: valkey/valkey:9.0.1
  resources:
    requests: {cpu: 500m, memory: 1Gi}

networkPolicy:
  enabled: true
  # Peers that may reach the api besides the release's own pods. With an Ingress, none means all.
  clients: []
  # Peers that may scrape.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # With any rule here, pods reach only each other, DNS and what the rules allow.
  egress: []

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

monitoring:
  # A ServiceMonitor and the alerts, for the Prometheus Operator.
  operator: false
  labels: {} # by which your Prometheus selects them
  # The dashboards, in a ConfigMap for Grafana's sidecar.
  dashboards: true
  dashboardLabels: {grafana_dashboard: "1"}
