"""`benchmarks/all.py`, on a page of its own. The benchmarks themselves run in `tests/slow`."""

import os
import re

import pytest

from support import ON_CPU, ROOT, run_python


def section(title, commands, figures):
    return f"## {title}\n\n```sh\n{commands}\n```\n\n<!-- measured -->\n{figures}\n\n<!-- end -->\n\n"


@pytest.fixture
def rerun(tmp_path):
    def run(text, *arguments):
        (page := tmp_path / "page.md").write_text(text)
        done = run_python(
            ROOT / "benchmarks" / "all.py", tmp_path, "--page", page, *arguments, env=os.environ | ON_CPU
        )
        return done, page.read_text()

    return run


def test_figures_are_replaced_and_those_of_a_failed_benchmark_stay(rerun, tmp_path):
    (tmp_path / "penguins.csv").write_text("| a\\1 |\n")
    broken, unmeasured = section("Broken", "echo half\nfalse\necho whole", "old"), "```sh\nexit 1\n```\n\n"
    done, page = rerun(broken + unmeasured + section("Birds", "cat penguins.csv", "old"))
    assert page == broken + unmeasured + section("Birds", "cat penguins.csv", "| a\\1 |")
    assert (done.returncode, done.stderr) == (1, "These failed, and keep their figures: Broken.\n")


def test_only_the_named_sections_run(rerun):
    first = section("One", "cat penguins.csv", "old")
    done, page = rerun(first + section("Two words", "echo 2", "old"), "--only", "Two words")
    assert (done.returncode, page) == (0, first + section("Two words", "echo 2", "2"))


def test_a_cpu_leaves_the_figures_of_a_gpu_alone(rerun):
    first = section("A GPU", "echo 1", "old")
    done, page = rerun(first + section("Llama", "echo 2", "old"))
    assert (done.returncode, page) == (0, first + section("Llama", "echo 2", "2"))
    done, page = rerun(first, "--only", "A GPU")
    assert (done.returncode, page) == (2, first)
    assert "'A GPU' is measured on a machine with a GPU." in done.stderr


@pytest.mark.parametrize(
    ("arguments", "says"), [((), "Put penguins.csv into"), (("--only", "x"), "It has: A, B.")]
)
def test_nothing_runs_if_something_is_missing(rerun, arguments, says):
    text = section("A", "echo 1", "old") + section("B", "cat penguins.csv", "old")
    done, page = rerun(text, *arguments)
    assert (done.returncode, page) == (2, text)
    assert says in done.stderr


def test_the_page_has_figures_from_every_benchmark():
    page = (ROOT / "docs" / "performance.md").read_text()
    measured = re.findall(
        r"^python benchmarks/(\w+)\.py.*\n```\n\n<!-- measured -->\n\d{4}-", page, re.MULTILINE
    )
    scripts = {path.stem for path in (ROOT / "benchmarks").glob("*.py") if "__main__" in path.read_text()}
    assert set(measured) == scripts - {"all", "compare_commits"}
