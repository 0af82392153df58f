"""The built wheel works outside the checkout, so it holds the configs and the templates."""

import json
import os
import subprocess
import sys
from pathlib import Path

from cauvis_lit.training.config_files import PACKAGED, read_config

CHECKOUT = Path(__file__).parents[1]
PROGRAM = """
import json, pathlib, sys

import cauvis_lit
from cauvis_lit.cli import main
from cauvis_lit.training.config_files import PACKAGED, read_config

package = pathlib.Path(cauvis_lit.__file__).parent
configs = {path.name: read_config(path) for path in PACKAGED.glob("*.yaml")}
pathlib.Path("installed.json").write_text(json.dumps([str(package), str(PACKAGED), configs]))
argv = ["fit", "-c", "mini", "-c", str(package / "doctor/tiny.yaml"), "--trainer.max_steps=1"]
sys.exit(main([*argv, "--trainer.accelerator=cpu", "--trainer.default_root_dir=run"]))
"""


def python(*argv, **options):
    result = subprocess.run([sys.executable, *argv], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr


def test_the_installed_wheel_trains_a_packaged_config_and_writes_the_report(data, tmp_path):
    target = tmp_path / "site-packages"
    python("-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}", cwd=CHECKOUT)
    [wheel] = tmp_path.glob("*.whl")
    offline = "--no-deps", "--no-index", "--no-compile", "--disable-pip-version-check"
    python("-m", "pip", "install", *offline, f"--target={target}", wheel)
    assert list(target.glob("*/cauvis-lit*"))  # The command.

    python("-c", PROGRAM, env=os.environ | {"PYTHONPATH": str(target)})
    package, folder, configs = json.loads(Path("installed.json").read_text())
    assert (Path(package), Path(folder)) == (target / "cauvis_lit", target / "cauvis_lit/configs")
    assert configs == {path.name: read_config(path) for path in PACKAGED.glob("*.yaml")}
    report = Path("run/report.html").read_text("utf-8")
    assert all(part in report for part in ("Worst images", "<polyline", "color-scheme"))
