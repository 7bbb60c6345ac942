# python3 make_env.py && docker compose up --build -d
#
# The containers share one network stack, as in a pod. So the servers listen only on its loopback, and a URL
# to the bucket works both for these workers and, through the gateway, for members.
name: gradchord

x-joined: &joined
  network_mode: service:network
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

x-gradchord: &gradchord
  <<: *joined
  image: gradchord:cpu
  pull_policy: never
  init: true
  cap_drop: [ALL]

x-broker: &broker
  GRADCHORD_BROKER_URL: redis://:${REDIS_PASSWORD:?run make_env.py}@127.0.0.1:6379/0

x-bucket: &bucket
  GRADCHORD_S3_BUCKET: gradchord
  GRADCHORD_S3_ACCESS_KEY_ID: ${S3_KEY_ID:?run make_env.py}
  GRADCHORD_S3_SECRET_ACCESS_KEY: ${S3_SECRET:?run make_env.py}

x-worker: &worker
  <<: *gradchord
  environment:
    <<: *broker
    GRADCHORD_ALLOW_CODE: "1"
  volumes: ["workers:/state"] # in one home, they share the cores and the cache

services:
  # Holds the network stack and its ports, so that any other container can restart alone.
  network:
    image: gradchord:cpu
    pull_policy: never
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: [sleep, infinity]
    init: true
    cap_drop: [ALL]
    restart: unless-stopped
    ports:
      - ${GATE_ADDRESS:-127.0.0.1}:7443:7443 # the gateway, with TLS
      - 127.0.0.1:5555:5555 # Flower
      - 127.0.0.1:3000:3000 # Grafana

  redis:
    <<: *joined
    image: redis:8.8
    command:
      - redis-server
      - --bind
      - 127.0.0.1
      - --port
      - "6379"
      - --requirepass
      - ${REDIS_PASSWORD:?run make_env.py}
      - --save
      - ""
      - --maxmemory-clients
      - 512mb
      - --proto-max-bulk-len
      - 16mb
      - --client-query-buffer-limit
      - 32mb
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make_env.py}
    healthcheck:
      test: [CMD, redis-cli, -p, "6379", ping]
      interval: 5s

  postgres:
    <<: *joined
    image: postgres:18
    command: [postgres, --listen_addresses=127.0.0.1, --port=5432]
    environment:
      POSTGRES_USER: gradchord
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make_env.py}
      POSTGRES_INITDB_ARGS: --auth-host=scram-sha-256 # or the image would trust loopback, and so the workers
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=gradchord]
      interval: 5s
      start_period: 5m

  s3:
    <<: *joined
    image: dxflrs/garage:v2.2.0
    command: [/garage, server]
    environment:
      GARAGE_CONFIG_FILE: /etc/garage.toml
      GARAGE_RPC_SECRET: ${GARAGE_RPC_SECRET:?run make_env.py}
      GARAGE_ADMIN_TOKEN: ${GARAGE_ADMIN_TOKEN:?run make_env.py}
      RUST_LOG: warn # by default it logs every presigned URL
    volumes: ["./garage.toml:/etc/garage.toml:ro", "s3:/var/lib/garage"]

  bucket:
    <<: *gradchord
    restart: "no"
    command: [python, /make_bucket.py]
    environment:
      <<: *bucket
      GARAGE_ADMIN_URL: http://127.0.0.1:3903
      GARAGE_ADMIN_TOKEN: ${GARAGE_ADMIN_TOKEN:?run make_env.py}
    volumes: ["./make_bucket.py:/make_bucket.py:ro"]
    depends_on: [s3]

  coordinator:
    <<: *gradchord
    # With `localhost`, the gateway would listen on the containers' loopback, which Docker cannot publish.
    command: >-
      gradchord up --public=${PUBLIC_HOST:-gradchord.localhost} --port=7443 --local-workers=0 --no-flower
    environment:
      <<: [*broker, *bucket]
      GRADCHORD_DATABASE_URL: postgresql://gradchord:${POSTGRES_PASSWORD}@127.0.0.1:5432/gradchord
      GRADCHORD_S3_ENDPOINT_URL: http://127.0.0.1:3900
      GRADCHORD_S3_REGION: garage
      GRADCHORD_API_TOKEN: ${API_TOKEN:?run make_env.py}
      GRADCHORD_METRICS_TOKEN: ${METRICS_TOKEN:-} # only Prometheus needs it
      GRADCHORD_WEB_PORT: "8080"
    volumes: ["coordinator:/state", "data:/data"]
    stop_grace_period: 2m # it ends the iteration first
    depends_on:
      redis: {condition: service_healthy}
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -c, "import urllib3; urllib3.request('GET', 'http://127.0.0.1:8080/healthz')"]
      start_period: 1m

  worker:
    <<: *worker
    command: [celery, -A, tasks, worker, -Q, cpu]
    deploy: {replicas: "${WORKERS:-2}"}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: gradchord:cuda
    build: {context: ../.., dockerfile: deploy/Dockerfile, args: {TORCH: cu130}}
    command: [celery, -A, tasks, worker, -Q, gpu]
    shm_size: 1gb # for NCCL
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  flower:
    <<: *gradchord
    command: [celery, -A, tasks, flower, --address=0.0.0.0, --port=5555, --max_tasks=5000]
    environment:
      <<: *broker
      FLOWER_BASIC_AUTH: gradchord:${FLOWER_PASSWORD:?run make_env.py}

  prometheus:
    <<: *joined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro", "prometheus:/prometheus"]
    secrets: [metrics_token]

  grafana:
    <<: *joined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run make_env.py}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboard.json:ro
      - grafana:/var/lib/grafana

secrets:
  metrics_token: {environment: METRICS_TOKEN}

volumes: {coordinator: {}, data: {}, grafana: {}, postgres: {}, prometheus: {}, s3: {}, workers: {}}
