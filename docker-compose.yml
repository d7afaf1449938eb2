# A broker, a pagecast worker and simulated traffic. From the host, the broker is at localhost:9092.
# `PAGECAST_TOKEN=... docker compose up` also serves the page, at localhost:8000, with the token as the password.
# `--profile monitoring` then adds Prometheus (9090), Alertmanager (9093) and Grafana (3000).
services:
  broker:
    image: apache/kafka:4.4.0
    ports:
      - 127.0.0.1:9092:9092
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://broker:19092,HOST://localhost:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "localhost:9092", --list]
      interval: 10s
      timeout: 15s
      start_period: 60s

  pagecast:
    build: {context: ., target: worker}
    command: [run, "kafka://broker:19092/views", --step, 1m]
    environment:
      PAGECAST_TOKEN: ${PAGECAST_TOKEN:-}
      PAGECAST_SERVE: ${PAGECAST_TOKEN:+0.0.0.0:8000}
      PAGECAST_PUBLIC_URL: http://localhost:8000
    ports:
      - 127.0.0.1:8000:8000
    restart: unless-stopped
    depends_on:
      broker: {condition: service_healthy}
    healthcheck:
      test: [CMD, pagecast, status, "kafka://broker:19092/views"]
      interval: 30s
      timeout: 20s
      start_period: 60s

  traffic:
    build: {context: ., target: traffic}
    command: ["broker:19092", views]
    depends_on:
      broker: {condition: service_healthy}

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.17.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./monitoring:/etc/prometheus:ro
    secrets: [pagecast_token]

  alertmanager:
    profiles: [monitoring]
    image: prom/alertmanager:v0.35.1
    ports:
      - 127.0.0.1:9093:9093
    volumes:
      - ./monitoring/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:13.2.3
    ports:
      - 127.0.0.1:3000:3000
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/pagecast_token
    volumes:
      - ./monitoring/grafana:/etc/grafana/provisioning:ro
    secrets: [pagecast_token]

secrets:
  pagecast_token: {environment: PAGECAST_TOKEN}

volumes:
  kafka:
