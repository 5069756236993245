# A small fleet on one machine, with one copy of each engine and no TLS. In this folder:
#
#   for name in TOLLBOOK_ADMIN_TOKEN TOLLBOOK_NODE_TOKEN DB_PASSWORD; do echo "$name=$(openssl rand -hex 24)"; done >.env
#   docker compose up --build --detach      # with --profile monitoring, also Prometheus and Grafana
#   docker compose exec control tollbook apply /etc/tollbook/tollbook.yaml
#   curl -i http://127.0.0.1:8080/v1/orders
#   docker compose exec control tollbook usage
name: tollbook

x-tollbook: &tollbook
  image: tollbook
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 45s # keep it 20 s above TOLLBOOK_DRAIN_DELAY (5 s) and TOLLBOOK_GRACE_PERIOD (10 s) together
  healthcheck:
    test: [CMD, curl, -fsS, "http://127.0.0.1:8081/readyz"]
    interval: 5s
    start_period: 1m

x-engines: &engines
  TOLLBOOK_KAFKA: kafka:9092
  TOLLBOOK_CLICKHOUSE: clickhouse://tollbook:${DB_PASSWORD:?put it in .env}@clickhouse:9000/tollbook
  TOLLBOOK_POSTGRES: postgres://tollbook:${DB_PASSWORD}@postgres:5432/tollbook?sslmode=disable

x-after-engines: &after-engines
  kafka: {condition: service_healthy}
  clickhouse: {condition: service_healthy}
  postgres: {condition: service_healthy}

# Compose stops services in the reverse of this order, so a gateway's last records are verified.
x-gateway: &gateway
  <<: *tollbook
  depends_on: [control, consumer, allocator, upstream]

x-gateway-environment: &gateway-environment
  TOLLBOOK_ROLES: gateway
  TOLLBOOK_KAFKA: kafka:9092
  TOLLBOOK_CONTROL: http://control:8081
  TOLLBOOK_NODE_TOKEN: ${TOLLBOOK_NODE_TOKEN:?put it in .env}
  TOLLBOOK_UPSTREAM: ${UPSTREAM:-http://upstream}

services:
  # Each gateway has a volume of its own for its spool, so they are not replicas of one service.
  gateway-1:
    <<: *gateway
    environment: {<<: *gateway-environment, TOLLBOOK_NODE: gateway-1}
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["gateway-1:/var/lib/tollbook"]

  gateway-2:
    <<: *gateway
    environment: {<<: *gateway-environment, TOLLBOOK_NODE: gateway-2}
    ports: ["127.0.0.1:8090:8080"]
    volumes: ["gateway-2:/var/lib/tollbook"]

  control:
    <<: *tollbook
    build: {context: ../.., dockerfile: deploy/Dockerfile} # for all the roles
    depends_on: *after-engines
    environment:
      <<: *engines
      TOLLBOOK_ROLES: control
      TOLLBOOK_ADMIN_TOKEN: ${TOLLBOOK_ADMIN_TOKEN:?put it in .env}
      TOLLBOOK_NODE_TOKEN: ${TOLLBOOK_NODE_TOKEN}
    ports: ["127.0.0.1:8081:8081"]
    # Its volume has the spool of events.
    volumes: ["control:/var/lib/tollbook", "../example/tollbook.yaml:/etc/tollbook/tollbook.yaml:ro"]

  consumer:
    <<: *tollbook
    depends_on: *after-engines
    environment: {<<: *engines, TOLLBOOK_ROLES: consumer}

  allocator:
    <<: *tollbook
    depends_on: *after-engines
    deploy: {replicas: 2}
    environment:
      <<: *engines
      TOLLBOOK_ROLES: allocator
      TOLLBOOK_NODE_TOKEN: ${TOLLBOOK_NODE_TOKEN}

  # It stands in for your API until UPSTREAM names that.
  upstream:
    image: traefik/whoami:v1.11
    restart: unless-stopped

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "localhost:9092"]
      interval: 10s
      start_period: 1m
    volumes: ["kafka:/var/lib/kafka/data"]

  clickhouse:
    image: clickhouse/clickhouse-server:26.7
    restart: unless-stopped
    environment:
      CLICKHOUSE_USER: tollbook
      CLICKHOUSE_PASSWORD: ${DB_PASSWORD}
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://clickhouse:8123/ping"]
      interval: 5s
      start_period: 1m
    ulimits: {nofile: 262144}
    volumes: ["clickhouse:/var/lib/clickhouse"]

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: tollbook
      POSTGRES_PASSWORD: ${DB_PASSWORD}
    healthcheck:
      # Over TCP, since the image first runs a temporary server on its socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, tollbook]
      interval: 5s
      start_period: 1m
    volumes: ["postgres:/var/lib/postgresql/data"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    profiles: [monitoring]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["../prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    profiles: [monitoring]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # to view
      GF_SECURITY_ADMIN_PASSWORD: ${DB_PASSWORD}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/datasources.yml:/etc/grafana/provisioning/datasources/tollbook.yml:ro
      - ../grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/tollbook.yml:ro
      - ../grafana/tollbook.json:/etc/grafana/dashboards/tollbook.json:ro

volumes:
  gateway-1:
  gateway-2:
  control:
  kafka:
  clickhouse:
  postgres:
