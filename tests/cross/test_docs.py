"""The examples and the docs' commands, in a copy of the checkout whose model is tiny."""

import re

import pytest

from doc_pages import CHECKED_ELSEWHERE, QUICK, SLOW, WITH_LLAMA_CPP, Reader, blocks
from support import ROOT, Runs, shell

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def reader(tmp_path, bases):
    return Reader(tmp_path, bases["llama"])


@pytest.fixture
def checkout(reader):
    return reader.folder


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


@pytest.mark.parametrize("pages", QUICK, ids="+".join)
def test_the_commands_run_in_order(reader, pages):
    reader.follow(*pages)
    assert (reader.folder / "runs" / QUICK[pages]).is_dir()


def test_the_other_pages_have_no_command_that_nothing_runs():
    for page in set(PAGES) - {ROOT / name for pages in [*QUICK, *SLOW, WITH_LLAMA_CPP] for name in pages}:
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
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
    assert page.name == "README.md" or f"({page.relative_to(ROOT).as_posix()})" in PAGES[0].read_text()
