"""Finds which of the user's files a set-up depends on, and reruns it if its cache is stale."""

import fnmatch
import os
import re
import tempfile
from pathlib import Path

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import Api, Report
from fumehood.orchestrator.project.copy_in import intake
from fumehood.orchestrator.project.copy_in.input_plan import Inputs
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.versions import digest_of, version_on_disk
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.policy import Policy

# Files with these names say what a project depends on, so a change to one calls for a new set-up.
_MANIFESTS = """
    *.lock *.lockb *-lock.* npm-shrinkwrap.json package.json .npmrc pyproject.toml setup.py
    setup.cfg *requirements*.txt *requirements*.in constraints*.txt pipfile environment.y*ml go.mod
    go.sum go.work cargo.toml gemfile *.gemspec pom.xml *.gradle *.gradle.kts composer.json mix.exs
    *.csproj makefile
"""
_MANIFEST = re.compile("|".join(map(fnmatch.translate, _MANIFESTS.split())))


def ensure(api: Api, policy: Policy, inputs: Inputs, report: Report) -> str:
    """Return the name of the sandbox that caches a policy's set-up, which runs now if need be."""
    request = requests.SetUp.parse(
        {"policy": policy, "secrets": inputs.secrets, "manifests": _manifests(inputs, policy)}
    )
    cache = api.sandboxes.set_up(request)
    if cache and not _is_outdated(Snapshot(api.files, cache.name, report)):
        report(f"the set-up is cached; `fumehood rm {cache.name}` makes it run again")
        return cache.name
    empty = requests.OpenSandbox(policy=policy.without("setup", "setup_allow"))
    sandbox = api.sandboxes.open(empty).name
    try:
        run = requests.SetupRun(
            sandbox=sandbox,
            inputs=intake.upload(api.files, sandbox, inputs, report),
            replaces=cache.identity if cache else None,
        )
        cache = api.sandboxes.set_up(request.replace(run=run))
    finally:
        api.sandboxes.remove(sandbox)
    assert cache, "a set-up that is run either fails or leaves a cache"
    return cache.name


def _is_outdated(cache: Snapshot) -> bool:
    """Return whether the user has since changed a file that the cached set-up changed too.

    If the cache were used then, one of the two changes would be lost.
    """
    rows = [row for row in cache.changed() if row.old not in ("", protocol.FOLDER)]
    folders = {}
    for row in rows:
        if folder := cache.folder_of(row):
            folders[row.path] = folder
    with tempfile.TemporaryDirectory() as spool:
        seen = cache.went_in(folders, Path(spool))
    return any(not old.matches(version_on_disk(folders[path] / path)) for path, old in seen.items())


def _manifests(inputs: Inputs, policy: Policy) -> list[str | tuple[str, str]]:
    """Return what identifies the inputs in the key of a set-up's cache.

    That is each input's folder, followed by the name and hash of each of its files that is a
    dependency manifest, or that the set-up's command names.
    """
    named = _paths_named_in(policy.setup or "", policy)
    found: list[str | tuple[str, str]] = []
    for plan in intake.make_plans(inputs):
        found.append(str(plan.root))
        for name in sorted(plan.entries):
            base = os.path.basename(name).lower()
            is_wanted = name in named or "/requirements/" in f"/{name}" or _MANIFEST.match(base)
            if is_wanted and "/.git/" not in f"/{name}" and os.path.isfile(plan.root / name):
                found.append((name, digest_of(plan.root / name)))
    return found


def _paths_named_in(command: str, policy: Policy) -> set[str]:
    """Return the paths in the workspace that the words of a set-up's command may stand for."""
    workdir = policy.workdir or protocol.WORKSPACE
    paths = set()
    for word in re.split(r"""[\s;&|()<>="']+""", command):
        without_workdir = re.sub(rf"^({re.escape(workdir)}|\$PWD|\$\{{PWD\}})/", "", word)
        path = os.path.normpath(without_workdir)
        paths.add(path)
        # With root, the workspace is the image's WORKDIR, which any start of the path may be.
        if policy.root and not policy.workdir and os.path.isabs(path):
            parts = path.split("/")
            paths.update("/".join(parts[start:]) for start in range(2, len(parts)))
    return paths
