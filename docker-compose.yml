# Redis, a server, an orchestrator and workers on one Docker host. See docs/deployment.md.
#
#   echo "REDIS_PASSWORD=$(openssl rand -hex 24)" >>.env
#   docker compose up -d --scale worker=3

x-fumehood: &fumehood
  build:
    context: .
    args:
      BASE_IMAGE: ${PYTHON_IMAGE:-python:3.12-slim}
      EXTRAS: ${EXTRAS:-s3,mcp}
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis:
      condition: service_healthy

services:
  redis:
    image: ${REDIS_IMAGE:-redis:7-alpine}
    user: redis
    # The password goes in on stdin, because any user of the host can read a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        requirepass $$REDISCLI_AUTH
        dir /data
        appendonly yes
        appendfsync always
        maxmemory-policy noeviction
        save ""
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?put REDIS_PASSWORD in .env, in letters and digits}
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30

  serve:
    <<: *fumehood
    command: fumehood serve --host 0.0.0.0 --domain ${SERVE_DOMAIN:-localhost:8710} ${SERVE_FLAGS:-}
    environment:
      FUMEHOOD_REDIS_URL: redis://:${REDIS_PASSWORD}@redis
      FUMEHOOD_IMAGE:
      FUMEHOOD_MODEL:
      FUMEHOOD_PRICES:
    ports: ["127.0.0.1:${SERVE_PORT:-8710}:8710"]
    healthcheck:
      test: ["CMD", "python", "-c", "import socket; socket.create_connection(('127.0.0.1', 8710))"]
      interval: 10s
      start_period: 30s

  orchestrator:
    <<: *fumehood
    command: fumehood orchestrator ${ORCHESTRATOR_FLAGS:-}
    environment:
      FUMEHOOD_REDIS_URL: redis://:${REDIS_PASSWORD}@redis
      OTEL_EXPORTER_OTLP_ENDPOINT:
      ANTHROPIC_API_KEY:
      ANTHROPIC_BASE_URL:
      # Other ways to reach a model; see docs/models.md. Mount any file that one of them names.
      ANTHROPIC_AUTH_TOKEN:
      ANTHROPIC_CUSTOM_HEADERS:
      ANTHROPIC_PROFILE:
      ANTHROPIC_CONFIG_DIR:
      ANTHROPIC_FEDERATION_RULE_ID:
      ANTHROPIC_ORGANIZATION_ID:
      ANTHROPIC_SERVICE_ACCOUNT_ID:
      ANTHROPIC_WORKSPACE_ID:
      ANTHROPIC_IDENTITY_TOKEN:
      ANTHROPIC_IDENTITY_TOKEN_FILE:
      FUMEHOOD_PROVIDER:
      AWS_REGION:
      AWS_BEARER_TOKEN_BEDROCK:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      ANTHROPIC_VERTEX_PROJECT_ID:
      CLOUD_ML_REGION:
      GOOGLE_APPLICATION_CREDENTIALS:
      ANTHROPIC_FOUNDRY_API_KEY:
      ANTHROPIC_FOUNDRY_RESOURCE:
    healthcheck:
      test: ["CMD", "fumehood", "status", "--healthy", "orchestrator"]
      interval: 10s
      start_period: 30s

  worker:
    <<: *fumehood
    command: fumehood worker ${WORKER_FLAGS:-}
    user: root  # for the socket, whose group differs from host to host
    # Without label=disable, SELinux would keep the worker from the socket.
    security_opt: ["no-new-privileges:true", "label=disable"]
    environment:
      FUMEHOOD_REDIS_URL: redis://:${REDIS_PASSWORD}@redis
      OTEL_EXPORTER_OTLP_ENDPOINT:
      FUMEHOOD_STORE: /store
      FUMEHOOD_IMAGE:
      BRAVE_API_KEY:
    volumes:
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      - store:/store
    stop_grace_period: 3m  # calls finish, and sandboxes are parked
    healthcheck:
      test: ["CMD", "fumehood", "status", "--healthy", "worker"]
      interval: 10s
      start_period: 30s

volumes:
  redis:
  store:
