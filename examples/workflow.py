"""Plan, three workers at once, review, merge. After a crash, run the same command again.

    python examples/workflow.py NAME "The task." PROJECT

Every run has an id, so one that has ended is not repeated, and one that was cut short goes on.
"""

import re
import sys

from fumehood.orchestrator import Client, Run


def finished(run: Run) -> str:
    outcome = run.wait()
    if outcome.exit_code:
        sys.exit(f"{run.id} {outcome.status}: {outcome.reason}")
    return outcome.text


def main(name: str, task: str, project: str) -> None:
    with Client() as client:
        plan = client.start(
            "Split this task into three parts that can be done apart from one another. Change "
            f"nothing. Answer with three numbered lines, each of which stands alone.\n\n{task}",
            id=f"{name}-plan",
            inputs=[project],
        )
        parts = re.findall(r"(?m)^\d[.)] +(.+)", finished(plan))
        if not parts:
            sys.exit(f"The plan has no numbered lines. See `fumehood logs {plan.id}`.")
        workers = [
            client.start(
                f"{part}\n\nThat is your part of this task; others do the rest:\n{task}",
                id=f"{name}-{number}",
                start_from=plan.id,
                review=True,
            )
            for number, part in enumerate(parts, 1)
        ]
        for worker in workers:
            finished(worker)
        for worker in workers:
            plan.sandbox.take(worker.sandbox)  # taking the same changes again does nothing
    print(f"Read the result with `fumehood diff {plan.id}`, and then apply it.")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
