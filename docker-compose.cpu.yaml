# For a machine with no GPU: docker compose -f docker-compose.yaml -f docker-compose.cpu.yaml up

x-environment: &environment
  MILLRACE_DEVICE: cpu
  MILLRACE_DEVICE_ID: cpu # the containers share the cores, so they take turns

services:
  learner:
    build: &image {target: cpu}
    deploy: !reset null
    environment:
      <<: *environment
      PET_NPROC_PER_NODE: 1
  rollout:
    build: *image
    deploy: !reset null
    environment: *environment
  teacher:
    build: *image
    deploy: !reset null
    environment: *environment

  # Even with no container, these would have the GPU image built.
  rollout-2: !reset null
  rollout-3: !reset null
  rollout-4: !reset null
  teacher-2: !reset null
  teacher-3: !reset null
