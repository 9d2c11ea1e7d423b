"""Task scores on a real model, and their memory."""

import tracemalloc

import pytest

from documents import write_jsonl
from harness_tasks import TASKS, assert_same, of_transformers, write_tasks
from support import FIXTURES
from unified_trainer import evaluate

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[False, True], ids=["base", "chat"])
def expected(request, tmp_path_factory):
    model = "HuggingFaceTB/SmolLM2-135M" + "-Instruct" * request.param
    folder = write_tasks(tmp_path_factory.mktemp("tasks"), lengths=(3, 8, 20))
    results = of_transformers(model, folder, TASKS, num_fewshot=1, apply_chat_template=request.param)
    return results, model, folder, request.param


def test_the_harness_gives_what_it_gives_on_transformers(expected, backend, tmp_path):
    results, model, folder, chat = expected
    assert_same(results, model, folder, tmp_path / "out.jsonl", num_fewshot=1, chat=chat, backend=backend)


@pytest.mark.parametrize(
    "options", [{"metric": "last_number", "max_tokens": 1}, {"metric": "choice", "choice_delimiter": ""}]
)
def test_memory_does_not_grow_with_the_records(tmp_path, options):
    # A prompt of one token needs no prefill. With the note, 1,000 records fill the reader's buffer.
    record, peaks = {"prompt": "?", "answer": "7", "choices": ["7", "8"], "note": "x" * 3000}, []
    for count in (20, 1000, 10_000):
        data = write_jsonl(tmp_path / f"{count}.jsonl", [record] * count)
        if count > 20:  # The first imports what is needed.
            tracemalloc.start()
        common = {"output": data.with_suffix(".csv"), "batch_size": 128, "backend": "mlx"}
        assert evaluate(FIXTURES / "v1" / "run", data, **common, **options)["count"] == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 1_000_000  # The records alone would take 30 MB.
