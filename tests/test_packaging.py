"""A wheel, an sdist and a git URL, each installed outside the checkout. Dependencies are those of the tests."""

import json
import shutil
import subprocess

import pytest

from tests.support.jobs import ROOT, job, python

BUILD = "import sys, setuptools.build_meta as backend; getattr(backend, 'build_' + sys.argv[1])('dist')"
RUN = """
import sys
from importlib.metadata import Distribution
sys.meta_path[:] = [finder for finder in sys.meta_path if "__editable__" not in finder.__module__]
(command,) = Distribution.at(sys.argv.pop(1)).entry_points
status = command.load()()
files = [module.__file__ for name, module in sys.modules.items() if name.startswith("modeling_tattention")]
assert all(file.startswith(sys.path[1]) for file in files), files
sys.exit(status)
"""


@pytest.mark.parametrize(
    "form", ["wheel", pytest.param("sdist", marks=pytest.mark.slow), pytest.param("git", marks=pytest.mark.slow)]
)
def test_it_installs_under_its_own_names_and_trains(form, tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs", "released", "*venv")
    shutil.copytree(ROOT, source, ignore=unwanted)
    if form == "git":
        if not shutil.which("git"):
            pytest.skip("needs git")
        settings = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
        for command in (["init"], ["add", "."], ["commit", "--message", "test"]):
            subprocess.run(["git", *settings, *command], cwd=source, check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"
    else:
        python("-c", BUILD, form, cwd=source)
        (requirement,) = (source / "dist").iterdir()
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"
    python("-m", "pip", "install", *offline, "--target", target, requirement, cwd=tmp_path)
    (metadata,) = target.glob("*.dist-info")
    assert {path.name for path in target.iterdir()} == {
        "bin",
        "modeling_tattention",
        "tattention_cli",
        "tattention_runtime",
        metadata.name,
    }

    task = "classifier" if form == "wheel" else "lm"  # an installed copy compiles its kernels anew, and lm has many
    printed = python("-c", RUN, metadata, *job(task, tmp_path, steps=2), "--json", cwd=tmp_path, PYTHONPATH=str(target))
    assert json.loads(printed) == json.loads((tmp_path / "runs" / task / "metrics.json").read_text())
