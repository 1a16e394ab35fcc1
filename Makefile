SHELL := bash
DEV := source .dev/env &&

.PHONY: setup demo test unit lint faults engines projects bench docs stop

setup:  ## The virtual environment, a Docker engine, the sandbox image and .dev/env
	@scripts/setup.sh

demo: setup  ## A scripted model fixes a bug, through the real queue and container
	@$(DEV) fumehood demo

lint: setup
	$(DEV) ruff check . && ruff format --check . && mypy

test: lint  ## Lint, types and tests
	@scripts/test-tools.sh
	$(DEV) python -m pytest -n 3 --dist loadfile

unit: setup  ## The quick tests, which need no Docker
	$(DEV) python -m pytest tests/unit

faults: setup  ## The long fault test; SEED=n picks the schedule
	$(DEV) python -m tests.faults.storm --calls 1200 --faults 110 --seed $(or $(SEED),1)

engines: setup  ## doctor and the lockdown, shell and checkpoint tests on other engines; ON=gvisor picks one
	@for engine in $(or $(ON),docker unconfined podman gvisor); do echo "== $$engine"; \
	scripts/other-engine.sh $$engine python -m pytest -q -n 2 -m "not docker_exec" \
	$(patsubst %,tests/integration/test_%.py,lockdown shell checkpoints saving) || exit; done

projects: setup  ## Real Python, Node and Go projects, each set up, fixed and applied
	$(DEV) python -m pytest tests/projects

bench: setup  ## Beside docker exec, docker run, llm-sandbox and SWE-ReX; ONLY=name picks parts
	@scripts/bench-tools.sh
	$(DEV) python -m bench $(ONLY)

docs: setup  ## Generate docs/cli.md
	$(DEV) python scripts/cli_docs.py >docs/cli.md

stop:  ## Stop the local stack, and the private engine if setup started one
	@if [ -f .dev/env ]; then $(DEV) fumehood down; fi
	@scripts/engine.sh stop
