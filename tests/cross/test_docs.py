"""The examples and the docs' commands, in a copy of the checkout whose model is tiny."""

import re
import shutil

import pytest

from support import ROOT, Runs, run_python, shell, write_birds, write_questions, write_text
from unified_trainer import load_config

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_IN_ORDER = {
    ("README.md", "docs/generation.md"): "llama/checkpoint-300",
    ("docs/training.md", "docs/checkpoints.md"): "llama/checkpoint-320",
    ("docs/rwkv7.md", "docs/compression.md"): "tuned/checkpoint-30",
    ("docs/dataflow.md", "docs/jax.md", "docs/mlx.md", "docs/own-model.md"): "ported/checkpoint-90",
    ("docs/data.md", "docs/evaluation.md", "docs/dataloaders.md"): "sums/checkpoint-5",
    ("docs/chats.md",): "colours/checkpoint-2",
    ("docs/experiments.md", "docs/tables.md", "docs/experiments-code.md"): "clipped/fold_index=0/mlp",
    ("docs/python.md",): "notebook/checkpoint-22",
    ("docs/models.md",): "experts/checkpoint-10",
    ("docs/watching.md",): "eager/checkpoint-30",
    ("docs/fine-tuning.md", "docs/quantization.md", "docs/export.md"): "finetune/checkpoint-30",
}
"""Pages, and a checkpoint that their commands leave."""
WITH_LLAMA_CPP = ("docs/shipping.md", "docs/objectives.md")
"""`tests/llama_cpp` runs their commands."""
SMALL_MODELS = "[{type: mlp, max_epochs: 2}, logistic, {type: random_forest, n_estimators: 3}]"
CHECKED_ELSEWHERE = re.compile(r"pip install|activate|benchmarks/")
"""`.ci/run` and the sessions `package` and `slow` install and measure."""


@pytest.fixture
def checkout(tmp_path, bases):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for family, sizes in (("llama", {"width": 16}), ("rwkv7", {"width": 64, "max_steps": 40})):
        config = tmp_path / "examples" / f"{family}.yaml"
        text = config.read_text()
        for name, value in {"layers": 1, "seq_len": 16, "batch_size": 4, **sizes}.items():
            text, count = re.subn(rf"{name}: \d+", f"{name}: {value}", text)
            assert count == 1
        config.write_text(text)
    config = tmp_path / "examples" / "finetune.yaml"
    text = config.read_text().replace("seq_len: 512", "seq_len: 48")
    text = text.replace("training:", "training:\n  jit_compile: false")
    config.write_text(re.sub("pretrained: .*", f"pretrained: {bases['llama']}", text))
    config = tmp_path / "examples" / "penguins.yaml"
    config.write_text(config.read_text().replace("[mlp, logistic, random_forest]", SMALL_MODELS))
    write_birds(tmp_path / "penguins.csv")
    write_questions(tmp_path / "questions.jsonl")
    write_text(tmp_path / "tinyshakespeare.txt", 5000)
    return tmp_path


def shrunk(found):
    return f"{found[1]}: {1 if found[1] == 'layers' else 16}"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def test_the_relay_gives_the_curve_of_an_unbroken_run(checkout):
    output = shell("examples/relay.sh tinyshakespeare.txt output_dir=relay", checkout)
    assert len(output.split("\nROMEO:", 1)[1]) > 200
    shell("unified-trainer train examples/llama.yaml backend=lightning output_dir=whole", checkout)
    runs = Runs(checkout, None, None)
    assert runs.column("relay", "backend") == ["mlx"] * 10 + ["jax"] * 10 + ["torch"] * 10
    for key in ("step", "learning_rate", "loss", "eval_loss"):
        assert runs.column("relay", key) == pytest.approx(runs.column("whole", key), rel=1e-4)


def test_the_compression_example_restores_what_it_has_not_seen(checkout):
    output = shell("examples/compress.sh tinyshakespeare.txt output_dir=coder", checkout)
    assert (checkout / "coder" / "checkpoint-40").is_dir()
    assert float(re.search(r"Compressed 500 bytes to \d+, (\S+) bits", output)[1]) < 3
    assert output.endswith("The restored file is the same.\n")


@pytest.mark.parametrize("pages", RUN_IN_ORDER, ids="+".join)
def test_the_commands_run_in_order(checkout, pages):
    for language, code in (block for page in pages for block in blocks(page)):
        if language == "sh" and not CHECKED_ELSEWHERE.search(code):
            shell(code, checkout)
            if (written := checkout / "pretrain.yaml").exists():
                written.write_text(re.sub(r"(layers|width|seq_len): \d+", shrunk, written.read_text()))
        elif language == "python":
            done = run_python("-c", code, cwd=checkout)
            assert done.returncode == 0, done.stderr
        elif language == "yaml":
            (checkout / "shown.yaml").write_text(code)
            load_config(checkout / "shown.yaml")
    assert (checkout / "runs" / RUN_IN_ORDER[pages]).is_dir()


def test_the_other_pages_have_no_command_that_nothing_runs():
    for page in set(PAGES) - {ROOT / name for pages in [*RUN_IN_ORDER, WITH_LLAMA_CPP] for name in pages}:
        for language, code in blocks(page):
            assert language == "text" or CHECKED_ELSEWHERE.search(code), (page, code)


def test_ci_calls_the_readmes_test_command():
    [command] = [code.strip() for _, code in blocks("README.md") if "bin/nox" in code]
    assert f'\n{command} "$@"\n' in (ROOT / ".ci" / "run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    assert page.name == "README.md" or f"({page.relative_to(ROOT).as_posix()})" in PAGES[0].read_text()
