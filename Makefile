SHELL := bash
DEV := source .dev/env &&
ENGINES := $(or $(ON),docker unconfined podman gvisor cgroup2)
integration = $(patsubst %,tests/integration/test_%.py,$(1))
QUEUE_TESTS := $(patsubst %,tests/unit/test_%.py,connection ledger clock streams) \
	$(call integration,rq approvals) tests/faults/test_outages.py

.PHONY: setup demo test unit lint faults engines queues projects bench docs stop

setup:  ## The virtual environment, a Docker engine, the sandbox image and .dev/env
	@scripts/setup.sh

demo:  ## A scripted model fixes a bug, through the real queue and container
	@scripts/setup.sh demo
	@$(DEV) fumehood demo

lint: setup
	$(DEV) ruff check . && ruff format --check . && mypy
	@scripts/harnesses.sh
	$(DEV) mypy --python-executable .dev/harnesses/bin/python --python-version 3.12 \
	--cache-dir .mypy_cache/harnesses --follow-imports silent \
	$(addprefix -m fumehood.orchestrator.integrations.,harbor_environment pydantic_workspace deepagents_backend)

test: lint  ## Lint, types and tests
	@scripts/test-tools.sh
	$(DEV) python -m pytest -n 4 --dist loadfile --no-loadscope-reorder

unit: setup  ## The quick tests, which need no Docker
	$(DEV) python -m pytest tests/unit

faults: setup  ## The long fault test; SEED=n picks the schedule, and ON=hosts the form with several
	@scripts/test-tools.sh
	$(DEV) python -m tests.faults.$(if $(filter hosts,$(ON)),storm_across_hosts --workers 3,storm --calls 1200) \
	--faults 108 --seed $(or $(SEED),1)

engines: setup  ## doctor and the lockdown, shell and checkpoint tests on other engines; ON=gvisor picks one
	@for engine in $(filter-out cgroup2,$(ENGINES)); do echo "== $$engine"; \
	scripts/other-engine.sh $$engine python -m pytest -q -n 2 -m "not docker_exec" \
	$(call integration,lockdown shell checkpoints saving cut_writes) || exit; done
	@$(if $(filter cgroup2,$(ENGINES)),echo "== cgroup2"; scripts/cgroup2-vm.sh bash -ec \
	'fumehood doctor; fumehood demo; fumehood down; \
	python -m pytest -v -p no:cacheprovider $(call integration,lockdown checkpoints)')

queues: setup  ## The queue's tests on Redis 6.2, Redis 8, Valkey and over TLS; ON=tls picks one
	@for redis in $(or $(ON),6.2 8 valkey tls); do echo "== $$redis"; \
	scripts/other-redis.sh $$redis python -m pytest -q -n 2 $(QUEUE_TESTS) || exit; done

projects: setup  ## Real Python, Node and Go projects, each set up, fixed and applied
	$(DEV) python -m pytest tests/projects

bench: setup  ## Beside docker exec, docker run, llm-sandbox and SWE-ReX; ONLY=name picks parts
	@scripts/bench-tools.sh
	$(DEV) python -m bench $(ONLY)

docs: setup  ## Generate the three references and the client's typed keywords
	$(DEV) python scripts/keyword_types.py >orchestrator/client/keywords.py
	$(DEV) python scripts/cli_docs.py >docs/cli.md
	$(DEV) python scripts/python_docs.py >docs/python-reference.md
	$(DEV) python scripts/http_docs.py >docs/http-reference.md

stop:  ## Stop the local stack, and the private engine if setup started one
	@if [ -f .dev/env ]; then $(DEV) fumehood down; fi
	@scripts/engine.sh stop
