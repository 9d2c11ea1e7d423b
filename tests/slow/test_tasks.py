"""Task scores on a real model, and their memory."""

import tracemalloc

import pytest

from documents import write_jsonl
from harness_tasks import TASKS, assert_same, of_transformers, write_tasks
from unified_trainer import evaluate
from unified_trainer.plugins.backends import installed_backends

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("chat", [False, True])
def test_the_harness_gives_what_it_gives_on_transformers(tmp_path, chat):
    model = "HuggingFaceTB/SmolLM2-135M" + "-Instruct" * chat
    folder = write_tasks(tmp_path / "tasks", lengths=(3, 8, 20))
    expected = of_transformers(model, folder, TASKS, num_fewshot=1, apply_chat_template=chat)
    for name in sorted({backend.name for backend in installed_backends()} - {"lightning"}):
        assert_same(
            expected, model, folder, tmp_path / f"{name}.jsonl", num_fewshot=1, chat=chat, backend=name
        )


@pytest.mark.parametrize("options", [{"metric": "last_number", "max_tokens": 1}, {"metric": "choice"}])
def test_memory_does_not_grow_with_the_records(runs, options):
    run, peaks = runs.train("run", "backend=torch", "training.max_steps=1").checkpoint, []
    for count in (20, 1000, 10_000):  # The first imports what is needed.
        records = [{"prompt": f"{at}?", "answer": "7", "choices": ["7", "8"]} for at in range(count)]
        write_jsonl(data := runs.folder / f"{count}.jsonl", records)
        tracemalloc.start()
        assert evaluate(run, data, output=runs.folder / f"{count}.csv", **options)["count"] == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 500_000  # The records alone would take 5 MB.
