"""Stock RQ, its command and its classes, sees what is true."""

import subprocess
from pathlib import Path

import rq
from rq.job import Job

from tests.support.fleet import FUMEHOOD, until
from tests.support.helpers import sh


def info(fleet):
    command = [Path(FUMEHOOD).with_name("rq"), "info", "--raw", "--url", fleet.url]
    return subprocess.check_output(command, text=True)


def queue_of(fleet, name="x"):
    return rq.Queue(f"fumehood:{name}", fleet.redis, serializer="json")


def running_job(fleet):
    (job,) = until(queue_of(fleet).started_job_registry.get_job_ids)
    return Job.fetch(job, fleet.redis, "json")


def test_a_call_and_a_failure(fleet, background):
    process, box, queue = fleet.worker(), fleet.client.sandbox("x"), queue_of(fleet)
    first = background(sh, box, "TOKEN=hunter2; sleep 4")
    job = running_job(fleet)
    second = background(sh, box, "exit 3 # hunter2", "exit_status")
    (waiting,) = until(lambda: queue.jobs)

    (worker,) = rq.Worker.all(queue=queue, serializer="json")
    assert (worker.pid, worker.get_state(), worker.get_current_job_id()) == (
        process.pid,
        "busy",
        job.id,
    )
    assert (job.get_status(), job.worker_name, job.description) == ("started", worker.name, "bash")
    assert (waiting.get_status(), waiting.started_at) == ("queued", None)
    assert waiting.args[0]["input"] == {"command": "exit 3 # hunter2"}
    shown = info(fleet)
    assert "queue fumehood:x 1, 1 executing, 0 finished, 0 failed" in shown
    assert f" {process.pid}) busy " in shown

    assert (first.result(), "status 3" in second.result()) == ("(no output)", True)
    assert "queue fumehood:x 0, 0 executing, 1 finished, 1 failed" in info(fleet)
    job, waiting = queue.fetch_job(job.id), queue.fetch_job(waiting.id)
    assert (job.get_status(), waiting.get_status()) == ("finished", "failed")
    assert job.enqueued_at <= job.started_at < job.ended_at <= waiting.started_at <= rq.utils.now()
    assert (job.ended_at - job.started_at).total_seconds() >= 4
    assert (job.latest_result().type.name, waiting.latest_result().exc_string) == (
        "SUCCESSFUL",
        "exit_status",
    )
    assert "hunter2" not in str(
        [ended.to_dict() | {"data": ended.data} for ended in (job, waiting)]
    )
    worker.refresh()
    assert (worker.get_state(), worker.failed_job_count) == ("idle", 1)

    box.park()
    assert "queue fumehood:x 0, 0 executing, 2 finished, 1 failed" in info(fleet)
    fleet.drain(process)
    assert rq.Worker.all(fleet.redis) == []


def test_a_killed_worker(fleet, background):
    doomed, box = fleet.worker(), fleet.client.sandbox("x")
    call = background(sh, box, "sleep 3")
    job = running_job(fleet)
    doomed.kill()
    until(lambda: job.get_status() == "queued")
    shown = info(fleet)
    assert ("queue fumehood:x 1, 0 executing" in shown, "worker " in shown) == (True, False)
    fleet.worker()
    assert running_job(fleet).worker_name != job.worker_name
    call.result(30)
    assert "queue fumehood:x 0, 0 executing, 1 finished, 0 failed" in info(fleet)
    assert len(rq.Worker.all(fleet.redis)) == 1


def test_rqs_own_tools_can_cancel_a_call_but_never_repeat_one(fleet, background):
    fleet.worker()
    box, queue = fleet.client.sandbox("x"), queue_of(fleet)
    first = background(sh, box, "echo once >>log; sleep 3; false", "exit_status")
    job = running_job(fleet)
    second = background(sh, box, "echo never >>log", "cancelled")
    until(lambda: queue.jobs)[0].cancel()
    assert "RQ" in second.result()
    first.result()
    queue.failed_job_registry.requeue(job.id)
    assert sh(box, "cat log") == "once\n"
