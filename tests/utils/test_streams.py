import os
import subprocess
import sys
from pathlib import Path

import pytest

from cauvis_lit.cli import main

PROGRAM = """
import pathlib, sys
from cauvis_lit.utils.console import err, out
from cauvis_lit.utils.streams import outlive_streams

@outlive_streams
def main():
    print("a")
    out.print("é" * 100_000)
    err.print("b")
    return 0 * pathlib.Path("result").write_text("kept")

sys.exit(main())
"""
FULL = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
LOST = "error: standard output: No space left on device. No file is affected.\n"


@pytest.mark.parametrize(
    ("redirection", "status", "said"),
    [
        (">&-", 0, "b\n"),
        (">&- 2>&-", 0, ""),
        ("| true", 0, "b\n"),
        (">ascii.txt", 0, "b\n"),
        pytest.param(">/dev/full", 1, f"b\n{LOST}", marks=FULL),
        pytest.param("2>/dev/full", 0, "", marks=FULL),
    ],
)
def test_a_command_finishes_with_closed_or_full_streams(redirection, status, said):
    os.environ["PYTHONIOENCODING"] = "ascii"
    command = ["sh", "-c", f'"$0" -c "$1" {redirection}', sys.executable, PROGRAM]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (status, said)
    assert Path("result").read_text() == "kept"


@FULL
def test_the_metrics_are_written_though_standard_output_is_full(trained, monkeypatch):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["validate", f"--ckpt_path={trained}/best.ckpt", "--out=."]) == 1
    assert Path("metrics.json").exists()
