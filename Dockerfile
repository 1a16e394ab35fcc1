# The server, the orchestrator and the worker, for docker-compose.yml. Sandboxes use Dockerfile.sandbox.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# Reviews and merges need git.
RUN command -v git || { apt-get update && apt-get install -y --no-install-recommends git; }

ARG EXTRAS=s3,mcp
COPY . /src
RUN python3 -m venv /opt/fumehood \
    && /opt/fumehood/bin/pip install --no-cache-dir -c /src/constraints.txt "/src[serve,$EXTRAS]"

ENV PATH=/opt/fumehood/bin:$PATH FUMEHOOD_HOME=/tmp/fumehood
WORKDIR /
USER 65534:65534
