"""A run that is ready to be started: its task, its agent with all files read, and its inputs."""

import dataclasses
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.replies import RunPlace
from fumehood.orchestrator.client.keyword_options import RunOptions
from fumehood.orchestrator.project import user_folders
from fumehood.orchestrator.project.copy_in import hidden_tests, planning
from fumehood.orchestrator.project.copy_in.input_plan import Inputs
from fumehood.orchestrator.project.git import repository
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.policy import Policy


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """All that a new run is made from, with the agent's files read. See `Client.launch`."""

    task: str
    agent: Agent
    inputs: Inputs = dataclasses.field(default_factory=Inputs)
    # These are the hidden tests.
    check_inputs: tuple[str, ...] = ()
    start_from: str | None = None
    id: str | None = None
    # A program made `id` up, so users may shorten it as they may one that the service made.
    is_id_generated: bool = False
    driving: requests.Driving = dataclasses.field(default_factory=requests.Driving)
    keeping: Keeping = dataclasses.field(default_factory=Keeping)
    # This sandbox already has the inputs and the set-up's result. See `Client.prepared`.
    prepared_in: str | None = None
    # The task only names the run, and someone else's agent is not given it as a prompt.
    is_task_a_title: bool = False
    # These paths below the user's home folder go into the sandbox's.
    personal_files: tuple[str, ...] = ()

    def hiding(self, paths: frozenset[str]) -> "RunPlan":
        """Return the plan with some real paths kept out of its inputs, and so from the model."""
        return dataclasses.replace(self, inputs=self.inputs._replace(hidden=paths))

    def to_request(self) -> requests.NewRun:
        """Return the request that starts the run, which does not yet name its set-up's cache.

        Raises `InvalidInput` if the task or the id is not allowed.
        """
        place = RunPlace(
            started_in=user_folders.current_folder(),
            folders=user_folders.folders_of(self.inputs.paths),
            repository=user_folders.current_repository(),
        )
        return requests.NewRun.parse(
            {
                "task": self.task,
                "agent": self.agent,
                "driving": self.driving,
                "id": self.id,
                "is_id_generated": self.is_id_generated,
                "place": place,
                "first_content": requests.FirstContent(
                    start_from=self.start_from, set_up_in=self.prepared_in
                ),
                "has_check_inputs": bool(self.check_inputs),
                "is_task_a_title": self.is_task_a_title,
                "keeping": self.keeping,
            }
        )


def real_paths(paths: Iterable[str]) -> frozenset[str]:
    """Return paths that a user gave, as absolute ones without links."""
    return frozenset(str(hidden_tests.real_path(path)) for path in paths)


def commit_of(path: str) -> str | None:
    """Return the commit that is checked out at a path, or None if it is in no repository."""
    real = hidden_tests.real_path(path)
    folder = real if real.is_dir() else real.parent
    return repository.head_commit(folder) or None if repository.is_in_repository(folder) else None


def files_going_in(folder: Path, hidden: frozenset[str]) -> list[Path]:
    """Return the real path of each plain file that goes in from a folder. Raises `OSError`."""
    plan = planning.make_plan(folder, secrets=False, hidden=hidden)
    return [plan.root / name for name, info in plan.entries.items() if stat.S_ISREG(info.st_mode)]


def plan_run(
    task: str, keywords: Mapping[str, Any], defaults: Policy | None = None, **driving: bool
) -> RunPlan:
    """Make a run's plan from its options, and read the agent's files. Raises `InvalidInput`.

    The options win over `defaults`. `driving` has the switches `warm` and `detach`.
    """
    options = RunOptions.load(keywords)
    agent = options.read_agent(defaults)
    if options.start_from and agent.policy.install_steps:  # That sandbox has the program.
        own_steps = agent.policy.setup[agent.policy.install_steps :]
        agent = agent.replace(policy=agent.policy.without("install_steps").replace(setup=own_steps))
    plan = RunPlan(
        task=task,
        agent=agent,
        inputs=options.chosen_inputs(),
        check_inputs=options.check_in,
        start_from=options.start_from,
        id=options.id,
        keeping=options.part(Keeping),
        driving=requests.Driving.parse(driving),
    )
    return plan.hiding(real_paths(options.check_in))
