"""Has someone else's agent do a run's work: starts it, watches it, and resumes it after a loss."""

import contextlib

from fumehood.orchestrator.api import events
from fumehood.orchestrator.api.exit_codes import FAILED, INFRASTRUCTURE, NEVER_STARTED
from fumehood.orchestrator.model.messages_api import ModelClient
from fumehood.orchestrator.model.stopping import Stopped
from fumehood.orchestrator.runs.budget import Budget
from fumehood.orchestrator.runs.ending import Ending
from fumehood.orchestrator.runs.hosted.model_port import ModelPort
from fumehood.orchestrator.runs.hosted.program_process import ProgramProcess
from fumehood.orchestrator.runs.hosted.recorder import Recorder
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line, readable

_POLL_SECONDS = 0.1
# The run ends once its container has been lost this often without a turn between.
_MAX_LOSSES = 3
_GO_ON = (
    "You were interrupted, and your processes have ended. The files are as they were last saved, "
    "so your last command may or may not have taken effect. Go on with the task."
)


class HostedAgent:
    """The program of a run's agent, for as long as this process owns the run."""

    def __init__(self, run: OwnedRun, model: ModelClient, budget: Budget) -> None:
        assert run.agent.program
        self._run = run
        self._program = run.agent.program
        self._model = model
        self._budget = budget

    def work_until_done(self) -> None:
        """Run the program until it exits with success.

        Raises `Ending` if it fails or a budget runs out, and `Stopped` if the run is to stop.
        """
        state = self._run.state
        losses = 0
        while True:
            turns_before = state.turns
            if self._work_once():
                return
            losses = 1 if state.turns > turns_before else losses + 1
            if losses >= _MAX_LOSSES or not self._program.resume:
                advice = "`fumehood resume` starts it again, on the files as they were last saved."
                raise Failure(f"{self._program.title} was lost with its container. {advice}")
            self._run.report(f"the container was lost, and {self._program.title} is resumed")

    def _work_once(self) -> bool:
        """Run the program once. Return True if it succeeded, and False if it was lost."""
        run = self._run
        recorder = Recorder(run, self._budget)
        port = ModelPort(run, self._model, recorder)
        process = ProgramProcess(run, self._show_output)
        try:
            if not process.find():
                self._start(process, recorder)
            port.open()
            self._watch(process, port, recorder)
        except (Ending, Stopped, Failure):
            if not run.stop.is_for_another_owner:
                process.end()
                port.close()
                with contextlib.suppress(Failure):
                    recorder.write_exit(None, "")
            raise
        finally:
            process.let_go()
            port.close()
            recorder.close()
        output = "" if self._program.is_quiet else readable(process.tails["stdout"]).strip()
        recorder.write_exit(process.exit_code, output)
        if process.exit_code:
            raise self._failure_of(process, port)
        return process.exit_code == 0

    def _start(self, process: ProgramProcess, recorder: Recorder) -> None:
        """Start the program, with its conversation if it has one, and the messages that wait."""
        run = self._run
        state = run.state
        recorder.check_budget()
        if state.open_uses:
            recorder.write_exit(None, "")
        run.read_mail()
        has_terminal = bool(run.setup.terminal)
        is_resumed = bool(state.has_reply and self._program.resume)
        prompt = "\n\n".join(state.unsent if is_resumed else state.given_messages)
        script = self._program.script(has_terminal, is_resumed)
        argv = ["sh", "-c", script, "sh", *self._program.arguments]
        if has_terminal and prompt and not state.finished and self._program.start_in_terminal:
            argv += ["--", prompt]
        elif is_resumed and not has_terminal and not prompt:
            prompt = _GO_ON
        recorder.expect(prompt)
        process.start(argv, prompt)

    def _watch(self, process: ProgramProcess, port: ModelPort, recorder: Recorder) -> None:
        """Wait until the program is over. Raises `Stopped` or `Ending` if the run ends first."""
        run = self._run
        while not process.is_over.wait(_POLL_SECONDS):
            if run.stop.is_set():
                raise Stopped
            if port.ending:
                raise port.ending
            if run.setup.terminal and self._program.start_in_terminal:
                self._type_new_messages(process, recorder)

    def _type_new_messages(self, process: ProgramProcess, recorder: Recorder) -> None:
        """Give a program on a terminal the messages that were sent to its run, with any notes."""
        run = self._run
        waiting = run.backend.runs.mail(run.id)
        if not any(mail["kind"] == "message" for mail in waiting):
            return
        with recorder.lock:
            unsent_before = len(run.state.unsent)
            run.read_mail()
            text = "\n\n".join(run.state.unsent[unsent_before:])
            recorder.expect(text)
        process.type_message(text)

    def _show_output(self, text: str) -> None:
        """Show the run's followers what a headless program prints, unless its turns show that."""
        run = self._run
        if not run.setup.terminal and not self._program.is_quiet:
            run.announce(events.CallOutput(type="output", call="", text=text))

    def _failure_of(self, process: ProgramProcess, port: ModelPort) -> Ending:
        """Return the ending for a program that has exited with an error."""
        printed = (readable(tail).strip() for tail in process.tails.values())
        last_words = " ".join(text[-400:].rpartition("\n")[2] for text in printed if text)
        reason = f"{self._program.title} exited with status {process.exit_code}."
        problem = port.last_problem
        if problem:
            reason += f" Its last request to the model failed: {problem.words}."
        if last_words:
            reason += f" Its last words: {one_line(last_words, 800)}"
        is_outage = (problem and problem.is_outage) or process.exit_code in NEVER_STARTED
        return Ending("failed", reason, INFRASTRUCTURE if is_outage else FAILED)
