"""The Makefile, with shell scripts that stand in for Python and the tools, and log how they are called."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT

pytestmark = pytest.mark.skipif(os.name == "nt" or not shutil.which("make"), reason="needs make and a POSIX shell")

PYTHON = """#!/bin/sh
echo "$(basename "$0") $*" >> log
case "$*" in
    --version) echo Python VERSION ;;
    -c*) [ VERSION != 3.9.6 ] ;;
    "-m venv --clear .venv") rm -r .venv; "$0" -m venv .venv ;;
    "-m venv .venv")
        mkdir -p .venv/bin; touch .venv/pyvenv.cfg .venv/pip
        for tool in python tattention ruff mypy pytest; do cp "$0" .venv/bin/$tool; done ;;
    "-m ensurepip") [ -f can-add-pip ] && touch .venv/pip ;;
    "-m pip show"*) false ;;
    "-m pip install"*) [ ! -f offline ] ;;
    "-m pip"*) [ -f .venv/pip ] ;;
esac
"""


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tools := tmp_path / "tools").mkdir()
    scripts = {
        "python3": PYTHON.replace("VERSION", "3.11.0"),
        "old": PYTHON.replace("VERSION", "3.9.6"),
        "uname": '#!/bin/sh\necho "${SYSTEM:-Linux}"',
        "nvidia-smi": '#!/bin/sh\n[ -n "$GPU" ]',
    }
    for name, text in scripts.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)

    def run(*arguments, succeeds=True, **variables):
        """What the stand-ins were asked, and what was said on standard error."""
        (tmp_path / "log").write_text("")
        environment = {"PATH": f"{tools}:{os.environ['PATH']}", **variables}
        done = subprocess.run(["make", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert (done.returncode == 0) == succeeds, done.stderr
        return (tmp_path / "log").read_text(), done.stderr

    return run


def test_the_demo_installs_no_tools_and_the_tests_add_them(make):
    log, _ = make("demo")
    assert "--editable .\n" in log
    assert "[dev]" not in log
    assert log.splitlines()[-1].startswith("tattention generate runs/demo")
    log, _ = make("test")
    assert "--editable .[dev]" in log
    assert [line.split()[0] for line in log.splitlines()] == ["python", "python", "ruff", "ruff", "mypy", "pytest"]
    (call,) = make("test-slow")[0].splitlines()
    assert call.endswith("--slow -m slow")


@pytest.mark.parametrize(("python", "named"), [("old", "old is Python 3.9.6"), ("absent", "not found")])
def test_an_unfit_python_is_named_before_anything_is_built(make, tmp_path, python, named):
    _, said = make("demo", f"PYTHON={python}", succeeds=False)
    assert "needs Python 3.11 to 3.14" in said
    assert named in said
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(
    ("damage", "is_made_anew"),
    [
        ("true", False),
        ("rm .venv/pip; touch can-add-pip", False),
        ("rm .venv/pip", True),
        ("cp tools/old .venv/bin/python", True),
        ("touch .venv/runnable; ln -sf /no/such/python .venv/bin/python", True),
    ],
)
def test_a_half_made_environment_is_completed(make, tmp_path, damage, is_made_anew):
    (tmp_path / "offline").touch()
    make("demo", succeeds=False)
    subprocess.run(f"rm offline; {damage}", shell=True, cwd=tmp_path, check=True)
    log, _ = make("demo")
    assert ("--clear" in log) == is_made_anew
    assert "--editable .\n" in log


def test_a_folder_that_is_no_environment_is_not_cleared(make, tmp_path):
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "notes.txt").touch()
    make("demo")
    assert (tmp_path / ".venv" / "notes.txt").exists()


@pytest.mark.parametrize("machine", [{}, {"GPU": "1"}, {"SYSTEM": "Darwin"}, {"TORCH_INDEX": "https://mine.invalid"}])
def test_only_linux_without_a_gpu_is_told_how_to_avoid_cuda(make, machine):
    log, said = make("demo", **machine)
    assert ("make demo TORCH_INDEX=https://download.pytorch.org/whl/cpu" in said) == (not machine)
    assert log.count("--index-url https://mine.invalid") == ("TORCH_INDEX" in machine)


def test_the_folder_that_the_demo_leaves_does_not_change_the_lint(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copytree(ROOT / "scripts" / "studies", tmp_path / "scripts" / "studies")  # which import their runs.py
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    done = subprocess.run([sys.executable, "-m", "ruff", "check", "."], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
