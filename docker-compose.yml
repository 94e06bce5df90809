# All four workers, on loopback. docs/reference/containers.md lists the variables.
#
#   docker compose up --wait
#   eval "$(scripts/compose-env.sh)"
name: outboard

x-build: &build
  context: .
  dockerfile: deploy/docker/Dockerfile

x-confined: &confined
  pull_policy: never
  user: "65532:65532"
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *confined
  restart: unless-stopped
  depends_on:
    token: {condition: service_completed_successfully, restart: true}
  environment: &environment
    OUTBOARD_TOKEN_FILE: /run/outboard/token
    OUTBOARD_STORE: ${OUTBOARD_STORE:-/var/lib/outboard}
    OUTBOARD_HUB: ${OUTBOARD_HUB:-0}
  # For a bucket. A model is code, so the credentials in your shell are not passed on.
  env_file: [{path: store-credentials.env, required: false}]
  volumes: ["token:/run/outboard:ro", "${OUTBOARD_STORE_FOLDER:-store}:/var/lib/outboard"]
  # The worker reads this limit, and ends its largest process before the kernel would.
  mem_limit: ${OUTBOARD_MEMORY:-8g}
  memswap_limit: ${OUTBOARD_MEMORY:-8g}
  shm_size: ${OUTBOARD_SHM_SIZE:-256m}
  # The worker drains for 25 s.
  stop_grace_period: 30s

services:
  # Stores OUTBOARD_TOKEN, or else keeps the last token, or else makes one. Then it exits.
  # It refuses a store that would be a path in the container, and so end with it.
  token:
    <<: *confined
    image: outboard-base:0.1.0
    build:
      <<: *build
      target: base
      args: [BASE_IMAGE, WORKER=caffe]
    network_mode: none
    environment: [OUTBOARD_TOKEN, OUTBOARD_STORE]
    volumes: ["token:/run/outboard"]
    command:
      - python
      - -c
      - |
        import os, pathlib, secrets, sys
        if (store := os.getenv("OUTBOARD_STORE")) and not store.startswith(("s3:", "gs:", "az:")):
            sys.exit("OUTBOARD_STORE must be a bucket here; name a folder in OUTBOARD_STORE_FOLDER")
        path, given = pathlib.Path("/run/outboard/token"), os.getenv("OUTBOARD_TOKEN")
        if given or not path.exists():
            path.write_text(given or secrets.token_urlsafe(32))

  pytorch:
    <<: *worker
    image: outboard-pytorch:0.1.0
    build:
      <<: *build
      args: [BASE_IMAGE, TORCH_CPU_INDEX, WORKER=pytorch]
    ports:
      - "127.0.0.1:${OUTBOARD_PYTORCH_PORT:-7701}:7701"
      - "127.0.0.1:${OUTBOARD_PYTORCH_HTTP_PORT:-8701}:8701"
    environment:
      <<: *environment
      OUTBOARD_HTTP_LISTEN: 0.0.0.0:8701

  tensorflow:
    <<: *worker
    image: outboard-tensorflow:0.1.0
    build:
      <<: *build
      args: [BASE_IMAGE, WORKER=tensorflow]
    ports:
      - "127.0.0.1:${OUTBOARD_TENSORFLOW_PORT:-7702}:7702"
      - "127.0.0.1:${OUTBOARD_TENSORFLOW_HTTP_PORT:-8702}:8702"
    environment:
      <<: *environment
      OUTBOARD_HTTP_LISTEN: 0.0.0.0:8702

  tflite:
    <<: *worker
    image: outboard-tflite:0.1.0
    build:
      <<: *build
      args: [BASE_IMAGE, WORKER=tflite]
    ports:
      - "127.0.0.1:${OUTBOARD_TFLITE_PORT:-7703}:7703"
      - "127.0.0.1:${OUTBOARD_TFLITE_HTTP_PORT:-8703}:8703"
    environment:
      <<: *environment
      OUTBOARD_HTTP_LISTEN: 0.0.0.0:8703

  caffe:
    <<: *worker
    image: outboard-caffe:0.1.0
    build:
      <<: *build
      args: [BASE_IMAGE, WORKER=caffe]
    ports:
      - "127.0.0.1:${OUTBOARD_CAFFE_PORT:-7704}:7704"
      - "127.0.0.1:${OUTBOARD_CAFFE_HTTP_PORT:-8704}:8704"
    environment:
      <<: *environment
      OUTBOARD_HTTP_LISTEN: 0.0.0.0:8704

volumes:
  store:
  token:
