# Redis, an orchestrator and workers on one Docker host. See docs/deployment.md.
#
#   echo "REDIS_PASSWORD=$(openssl rand -hex 24)" >>.env
#   docker compose up -d --scale worker=3

x-fumehood: &fumehood
  build:
    context: .
    args:
      BASE_IMAGE: ${PYTHON_IMAGE:-python:3.12-slim}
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

  orchestrator:
    <<: *fumehood
    command: fumehood orchestrator
    environment:
      FUMEHOOD_REDIS_URL: redis://:${REDIS_PASSWORD}@redis
      ANTHROPIC_API_KEY:
      ANTHROPIC_BASE_URL:
    healthcheck:
      test: ["CMD", "fumehood", "status", "--healthy", "orchestrator"]
      interval: 10s
      start_period: 30s

  worker:
    <<: *fumehood
    command: fumehood worker ${WORKER_FLAGS:-}
    user: root  # for the socket, whose group differs from host to host
    environment:
      FUMEHOOD_REDIS_URL: redis://:${REDIS_PASSWORD}@redis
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
