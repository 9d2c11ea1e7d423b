"""A part of `doctor --check`. tests/slow has the whole."""

from self_checks import check_from_source, rows_of


def test_the_recurrence_is_checked_from_a_source_tree(backend, tmp_path):
    done = check_from_source(tmp_path, "--backend", backend, "--case", "wkv7 fp32")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"\n{backend} ({backend}: " in done.stdout
    assert rows_of(done.stdout)[-1] == ("wkv7 fp32", "ok")
