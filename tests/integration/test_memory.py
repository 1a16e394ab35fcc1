"""Memory by meaning, with the real embedding model."""

import shutil

from fumehood.orchestrator.local.stack import LocalStack
from fumehood.orchestrator.runs.memory import notes
from fumehood.orchestrator.service.backend.backend import Backend
from tests.support.fake_api import DONE, results, use

OLD = {
    "Customers are charged twice.": "The payment webhook was not idempotent; it now is.",
    "The dog photos load slowly.": "Thumbnails are now made ahead of time.",
}


def test_a_run_gets_the_notes_that_bear_on_it_and_can_search_the_rest(own, model, tmp_path):
    backend = Backend(local=LocalStack(own.home))
    fillers = {f"Rename the variable x{n}.": "It is renamed." for n in range(150)}
    for number, pair in enumerate((OLD | fillers).items()):
        backend.memories.add("m", notes.note(str(number), *pair))
    backend.close()
    api = model([[use("recall", query="Why are puppy pictures sluggish?")], DONE, DONE])
    own("run", "--remember", "m", "A buyer was billed two times.")
    opening = api.requests[0]["messages"][0]["content"][0]["text"]
    assert ("webhook" in opening, "x149" in opening, opening.count("\n- ")) == (True, True, 10)
    assert "Thumbnails" in results(api.requests[1])[0]["content"].split("\n")[1]

    shutil.copytree(next(own.home.glob("models/*/snapshots/*")), folder := tmp_path / "model")
    own("run", "--remember", "m", "Double billing.", env={"FUMEHOOD_EMBEDDINGS": str(folder)})
    assert "webhook" in str(api.requests[2]["messages"])
    (folder / "tokenizer.json").unlink()
    told = own("run", "--remember", "m", "Go.", env={"FUMEHOOD_EMBEDDINGS": str(folder)}, code=1)
    assert "embedding model" in told.stderr
