# Millrace on one machine with NVIDIA GPUs. Settings go in .env; docs/deploy.md is the manual.
name: millrace

x-container: &container
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local} # which rotates

x-secret-files: &secret-files
  MILLRACE_REDIS_PASSWORD_FILE: /secrets/services/redis_password
  MILLRACE_WORKER_SECRET_FILE: /secrets/services/worker_secret

x-environment: &environment
  <<: *secret-files
  MILLRACE_BIND: 0.0.0.0
  MILLRACE_PORT: 8000
  MILLRACE_URL: http://api:8000
  MILLRACE_REDIS_URL: redis://redis:6379
  MILLRACE_STORAGE: /storage
  MILLRACE_LOG_FORMAT: json
  XDG_CACHE_HOME: /cache # ours, and vLLM's compiled kernels
  HF_HOME: /cache/huggingface
  HF_TOKEN:
  HF_ENDPOINT:

x-worker-environment: &worker-environment
  <<: *environment
  CUDA_DEVICE_ORDER: PCI_BUS_ID # so that indices are those of nvidia-smi
  MILLRACE_VLLM_ARGS:

x-sandbox-secret: &sandbox-secret
  MILLRACE_SANDBOX_SECRET_FILE: /secrets/sandbox/secret

x-rollout-environment: &rollout-environment
  <<: [*worker-environment, *sandbox-secret]
  MILLRACE_SANDBOX_URL: ${SANDBOX:+http://sandbox:8000}

x-mounts:
  - &secrets secrets:/secrets/services:ro
  - &sandbox sandbox:/secrets/sandbox:ro
  - &storage storage:/storage
  - &cache cache:/cache
  - &models ${MODELS_DIR:-models}:/models:ro

x-service: &service
  <<: *container
  init: true
  # Services need no order. This one stops Redis last, after the learner's checkpoint.
  depends_on:
    init: {condition: service_completed_successfully}
    redis: {condition: service_started}
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - >-
        import http.client, sys; own = http.client.HTTPConnection("127.0.0.1:8000");
        own.request("GET", "/readyz"); sys.exit(own.getresponse().status != 200)
    interval: 10s
    timeout: 10s
    start_period: 5m

x-worker: &worker
  <<: *service
  build: {context: ., dockerfile: deploy/Dockerfile, target: gpu}
  volumes: [*secrets, *cache, *models]
  shm_size: 16gb
  stop_grace_period: 2m
  # Each sees every GPU and uses those of CUDA_VISIBLE_DEVICES, which one variable can list.
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

x-rollout: &rollout
  <<: *worker
  command: [millrace, serve, rollout]
  volumes: [*secrets, *cache, *models, *sandbox]
  env_file: [{path: .env.rollout, required: false}] # MILLRACE_SECRET_NAME=value

x-teacher: &teacher
  <<: *worker
  command: [millrace, serve, teacher]

services:
  init:
    <<: *container
    restart: "no"
    build: &api-image {context: ., dockerfile: deploy/Dockerfile, target: api}
    command: [millrace, init, /secrets, --redis-bind, 0.0.0.0]
    environment:
      <<: [*secret-files, *sandbox-secret]
      MILLRACE_TOKEN_FILE: &token /secrets/users/token
    volumes: ["secrets:/secrets/services", "token:/secrets/users", "sandbox:/secrets/sandbox"]
    network_mode: none

  redis:
    <<: *container
    image: valkey/valkey:9.0.1
    user: "10001:10001" # who owns the secrets
    entrypoint: [valkey-server, /secrets/services/redis.conf]
    volumes: [*secrets]
    depends_on:
      init: {condition: service_completed_successfully}
    healthcheck:
      test:
        - CMD-SHELL
        - >-
          REDISCLI_AUTH=$$(cat /secrets/services/redis_password) valkey-cli -h 127.0.0.1 ping
          | grep -q PONG
      interval: 10s

  api:
    <<: *service
    build: *api-image
    command: [millrace, serve, api]
    environment:
      <<: *environment
      MILLRACE_TOKEN_FILE: *token
    volumes: [*secrets, *cache, *models, *storage, "token:/secrets/users:ro"]
    ports: ["127.0.0.1:${API_PORT:-8000}:8000"]

  learner:
    <<: *worker
    command: [python, -m, torch.distributed.run, --standalone, -m, millrace, serve, learner]
    environment:
      <<: *worker-environment
      CUDA_VISIBLE_DEVICES: ${LEARNER_GPUS:-0}
      PET_NPROC_PER_NODE: gpu # torchrun starts a rank on each
      TORCH_ELASTIC_SHUTDOWN_TIMEOUT: ${CHECKPOINT_SECONDS:-900}
      MILLRACE_ADVERTISE: learner
      MILLRACE_WEIGHTS_PORT: 50051
    volumes: [*secrets, *cache, *models, *storage]
    stop_grace_period: ${CHECKPOINT_SECONDS:-900}s

  rollout:
    <<: *rollout
    environment:
      <<: *rollout-environment
      CUDA_VISIBLE_DEVICES: ${ROLLOUT_GPUS:-0}
      MILLRACE_ADVERTISE: rollout

  teacher:
    <<: *teacher
    environment:
      <<: *worker-environment
      CUDA_VISIBLE_DEVICES: ${TEACHER_GPUS:-0}
      MILLRACE_POOL: ${TEACHER_POOL:-}
      MILLRACE_ADVERTISE: teacher

  # Each further worker has one container if .env gives it GPUs, and otherwise none.
  rollout-2:
    <<: *rollout
    scale: 0${ROLLOUT_2_GPUS:+1}
    environment:
      <<: *rollout-environment
      CUDA_VISIBLE_DEVICES: ${ROLLOUT_2_GPUS:-}
      MILLRACE_ADVERTISE: rollout-2

  rollout-3:
    <<: *rollout
    scale: 0${ROLLOUT_3_GPUS:+1}
    environment:
      <<: *rollout-environment
      CUDA_VISIBLE_DEVICES: ${ROLLOUT_3_GPUS:-}
      MILLRACE_ADVERTISE: rollout-3

  rollout-4:
    <<: *rollout
    scale: 0${ROLLOUT_4_GPUS:+1}
    environment:
      <<: *rollout-environment
      CUDA_VISIBLE_DEVICES: ${ROLLOUT_4_GPUS:-}
      MILLRACE_ADVERTISE: rollout-4

  teacher-2:
    <<: *teacher
    scale: 0${TEACHER_2_GPUS:+1}
    environment:
      <<: *worker-environment
      CUDA_VISIBLE_DEVICES: ${TEACHER_2_GPUS:-}
      MILLRACE_POOL: ${TEACHER_2_POOL:-}
      MILLRACE_ADVERTISE: teacher-2

  teacher-3:
    <<: *teacher
    scale: 0${TEACHER_3_GPUS:+1}
    environment:
      <<: *worker-environment
      CUDA_VISIBLE_DEVICES: ${TEACHER_3_GPUS:-}
      MILLRACE_POOL: ${TEACHER_3_POOL:-}
      MILLRACE_ADVERTISE: teacher-3

  # For the policy's programs, if .env asks for it. It has no other secret, and none of the jobs.
  sandbox:
    <<: *service
    build: *api-image
    command: [millrace, serve, sandbox]
    scale: 0${SANDBOX:+1}
    environment:
      <<: *sandbox-secret
      MILLRACE_BIND: 0.0.0.0
      MILLRACE_PORT: 8000
      MILLRACE_LOG_FORMAT: json
    volumes: [*sandbox]
    # Docker's default profiles forbid the namespaces and mounts that bubblewrap is made of.
    security_opt: ["no-new-privileges:true", "seccomp=unconfined", "apparmor=unconfined"]
    mem_limit: ${SANDBOX_MEMORY:-8g}

  prometheus:
    <<: *container
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --web.listen-address=0.0.0.0:9090
    volumes:
      - ./deploy/prometheus/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./deploy/helm/millrace/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    dns_search: . # an unused worker's name must not find a machine on the host's network
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s

  grafana:
    <<: *container
    image: grafana/grafana:12.3.1
    # Anyone who reaches it may look, as at /metrics. There is no account, so no password to guess.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/pipeline.json
    volumes:
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/helm/millrace/files/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 1m

volumes:
  storage: # the jobs
  cache: # models from the hub, uploaded models, and jobs' packages
  models: # empty, in place of MODELS_DIR
  secrets:
  token: # apart from the other secrets, because users' code runs on the workers
  sandbox: # its secret
  prometheus:
