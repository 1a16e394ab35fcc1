"""Random steps against the real ledger, beside a model of what it must say. No container is used.

`python -m tests.faults.ledger_machine STEPS SEED` is the long version.
"""

import collections
import itertools
import json
import random
import sys
import tempfile

from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import Call, Survey
from fumehood.sandbox.contract.records import Checkpoint
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.ledger import LeaseLost
from fumehood.sandbox.queue.ledger_replies import Move
from fumehood.tools import Result
from tests.support.fleet import Fleet

SANDBOXES, WORKERS = ("x", "y"), ("w1", "w2")
UNSYNCED = ["--appendonly", "no"]  # nothing is restarted here


class Machine:
    """Old tokens keep trying, and every op that is safe to repeat is sometimes sent twice."""

    def __init__(self, fleet, seed):
        self.ledger, self.db, self.rng = fleet.ledger, fleet.redis, random.Random(seed)
        self.owner = dict.fromkeys(SANDBOXES)  # the token that holds each
        self.tokens = {name: ["none"] for name in SANDBOXES}
        self.worker_of = {}  # by token
        self.pending = {name: [] for name in SANDBOXES}
        self.recent = {name: ["none"] for name in SANDBOXES}  # calls, answered or not
        self.taken = set()  # calls whose job has left the queue under the present lease
        self.tried = collections.defaultdict(list)  # by call, the tokens that began it
        self.results = {}
        self.listed = set()  # each call that RQ was told is executing, with its token
        self.head, self.last = dict.fromkeys(SANDBOXES, 0), dict.fromkeys(SANDBOXES, 0)
        self.claimed = {}  # by token
        self.seen = collections.Counter()
        for name in SANDBOXES:
            self.ledger.create(name, kind="named", policy=Policy(), creator="ann")
        self.beat()

    def beat(self):
        for worker in WORKERS:
            state = {"id": worker, "draining": False, "problem": ""}
            self.ledger.beat(state, identity={"pid": "1"}, stack="s")

    def run(self, steps):
        weights = {
            self.submit: 3, self.claim: 2, self.take: 4, self.begin: 3, self.commit: 5,
            self.cancel: 1, self.release: 0.4, self.lapse: 0.4, self.resync: 0.4, self.rewind: 0.2,
            self.list_as_executing: 2,
        }  # fmt: skip
        for self.step in range(1, steps + 1):
            name = self.rng.choice(SANDBOXES)
            token = self.rng.choice([*self.tokens[name][-2:], self.tokens[name][-1]])
            call = self.rng.choice([*self.recent[name][-3:], *self.pending[name][:1] * 3])
            self.rng.choices(list(weights), list(weights.values()))[0](name, token, call)
            self.check(name)
            if self.step % 100 == 0:
                self.beat()
                self.ledger.sweep()
        for call, text in self.results.items():
            assert self.stored_results(call) == [text]
        return self.seen

    def repeated(self, op, *arguments, **named):
        first = op(*arguments, **named)
        if self.rng.random() < 0.3:
            self.seen["repeats"] += 1
            assert op(*arguments, **named) == first
        return first

    def submit(self, name, _, old):
        call = old if old != "none" and self.rng.random() < 0.2 else f"c{self.step}"
        if len(self.pending[name]) < 6:
            self.repeated(self.ledger.submit, name, [Call(Survey(), call)])
            if call != old:
                self.pending[name].append(call)
                self.recent[name].append(call)

    def claim(self, name, *_):
        token, worker = f"t{self.step}", self.rng.choice(WORKERS)
        claim = self.repeated(self.ledger.claim, name, worker=worker, token=token)
        assert bool(claim) == bool(self.pending[name] and not self.owner[name])
        if claim:
            assert claim.record.head == self.head[name]
            self.owner[name], self.worker_of[token] = token, worker
            self.tokens[name].append(token)
            self.claimed[token] = claim.record

    def take(self, name, token, _):
        try:
            job = self.ledger.take(name, token=token, begin=self.rng.random() < 0.5, wait=0)
        except LeaseLost:
            assert token != self.owner[name]
            return
        assert token == self.owner[name]
        assert (job and job.id) == next(iter(self.queued(name)), None)
        if job:
            self.taken.add(job.id)
            self.count(job.began, job.id, token)

    def list_as_executing(self, name, token, call):
        worker = self.worker_of.get(token, "w1")
        self.repeated(self.ledger.list_as_executing, worker, calls=[(name, token, call)])
        if token == self.owner[name] and call in self.taken:
            self.listed.add((call, token))

    def begin(self, name, token, call):
        if call in self.taken or token != self.owner[name] or call not in self.pending[name]:
            began = self.ledger.begin(name, token=token, call=call)
            assert bool(began) == (token == self.owner[name] and call in self.pending[name])
            self.count(began, call, token)

    def count(self, began, call, token):
        if began:
            self.tried[call] += [token] * (token not in self.tried[call])
            assert began.attempts == len(self.tried[call])
            self.seen["second attempts"] += began.attempts > 1

    def is_running(self, name, call):
        return call in self.pending[name] and self.tried[call][-1:] == [self.owner[name]]

    def commit(self, name, token, call):
        text = f"step {self.step} by {token}"
        self.ledger._commits = itertools.repeat(self.step)  # a repeat has the same nonce
        move = Move(self.step, self.step, Checkpoint(self.step, "state", 1, call, "", 0))
        after = (self.head[name], self.last[name])
        may_commit = token == self.owner[name] and self.is_running(name, call)
        arguments = {"token": token, "call": call, "result": Result(text), "move": move}
        if self.rng.random() < 0.1:  # as if Redis had forgotten a checkpoint
            ahead = (after[0] + 1, after[1] + 1)
            outcome = self.ledger.commit(name, after=ahead, **arguments)
            assert outcome == ("behind" if may_commit else "refused")
        committed = self.repeated(self.ledger.commit, name, after=after, **arguments) == "committed"
        assert committed == may_commit
        if committed:
            self.head[name] = self.last[name] = self.step
            self.finish(name, call, text)
        self.seen["commits" if self.results.get(call) == text else "refused commits"] += 1
        self.seen["stale commits"] += token != self.owner[name] and call in self.pending[name]

    def cancel(self, name, _, call):
        force, running = self.rng.random() < 0.5, self.is_running(name, call)
        result = Result.failed("cancelled", f"cancelled at {self.step}")
        self.repeated(self.ledger.answer, call, result=result, force=force)
        if call in self.pending[name] and (force or not running):
            self.seen["cancels"] += 1
            self.finish(name, call, result.content)
            if running:
                self.end_lease(name)

    def finish(self, name, call, text):
        self.results[call] = text
        self.pending[name].remove(call)
        self.taken.discard(call)
        status = self.db.hget(keys.RQ_JOB + call, "status")
        assert status == (b"failed" if text.startswith("cancelled") else b"finished")

    def release(self, name, token, _):
        self.repeated(self.ledger.release, name, token=token)
        if token == self.owner[name]:
            self.end_lease(name)

    def rewind(self, name, *_):
        is_idle = not (self.owner[name] or self.pending[name])
        assert self.repeated(self.ledger.set_head, name, checkpoint=0) == is_idle
        self.head[name] *= not is_idle

    def resync(self, name, token, _):
        if token not in self.claimed:
            return
        running = [call for call in self.pending[name] if self.is_running(name, call)]
        held = self.repeated(self.ledger.resync, self.claimed[token], running=running)
        assert held == (token == self.owner[name])
        if held:
            self.taken = self.taken - set(self.pending[name]) | set(running)
            self.listed -= {(call, token) for call in self.pending[name] if call not in running}

    def lapse(self, name, _, call):
        """A heartbeat expires. The worker is back within its grace, or else it is not."""
        if not (worker := self.worker_of.get(self.owner[name])):
            return
        self.db.delete(keys.WORKER + worker)
        self.ledger.poll(call)
        self.ledger.sweep()
        assert self.ledger.record(name).token == self.owner[name]
        if self.rng.random() < 0.6:
            self.db.hincrby(keys.LAPSED, worker, -2000)
            self.ledger.sweep()
            self.seen["lapses"] += 1
            for held in SANDBOXES:
                if self.worker_of.get(self.owner[held]) == worker:
                    self.end_lease(held)
        self.beat()

    def end_lease(self, name):
        self.owner[name] = None
        self.taken -= set(self.pending[name])

    def queued(self, name):
        return [call for call in self.pending[name] if call not in self.taken]

    def stored_results(self, call):
        return [json.loads(e[b"result"])["content"] for _, e in self.db.xrange(keys.RESULT + call)]

    def check(self, name):
        queue = keys.CALL_QUEUE + name
        reads = self.db.pipeline(transaction=False).hmget(keys.SANDBOX + name, "token", "head")
        reads.lrange(keys.PENDING + name, 0, -1).lrange(keys.RQ_QUEUE + queue, 0, -1)
        reads.zrange(keys.RQ_STARTED + queue, 0, -1).llen(keys.RQ_QUEUE + keys.OPEN_QUEUE)
        (token, head), pending, queued, started, opens = reads.execute()
        assert (token and token.decode(), int(head)) == (self.owner[name], self.head[name])
        assert [call.decode() for call in pending] == self.pending[name]
        assert [call.decode() for call in queued] == self.queued(name)
        taken = {(call, self.owner[name]) for call in self.taken & {*self.pending[name]}}
        executions = {f"{call}:{token}" for call, token in taken & self.listed}
        assert {execution.decode() for execution in started} == executions
        assert opens == sum(bool(self.pending[n] and not self.owner[n]) for n in SANDBOXES)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, UNSYNCED) as fleet:
        print(dict(Machine(fleet, int(sys.argv[2])).run(int(sys.argv[1]))))
