import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from modeling_tattention.tasks.lm import evaluate
from tattention_runtime import lm_scoring
from tattention_runtime.data.text.windows import DocumentWindows, EvaluationWindows


def separate_windows(documents, context, opener, memory=0):
    is_chat = documents.is_target[-1]
    if is_chat:
        return DocumentWindows(documents, context, opener)
    windows = EvaluationWindows(documents.tokens, context, documents.tokens[-1], opener=opener)
    windows.spans = np.array([[0, 0, len(documents.tokens)]])  # for the progress bar
    return windows


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Unpacks a release's files into the working directory, and returns what they gave under that release.

    The releases scored text in separate windows, so their models are held to their scores in such windows.
    """
    for module in lm_scoring, evaluate:
        monkeypatch.setattr(module, "scoring_windows", separate_windows)

    def unpacked(version):
        with tarfile.open(Path(__file__).parent / "runs" / f"{version}.tar.xz") as archive:
            archive.extractall(tmp_path, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
        for recipe in tmp_path.glob("*/training_recipe.yaml"):  # FOLDER stands for the unpacked folder
            recipe.write_text(recipe.read_text().replace("FOLDER", str(tmp_path.resolve())), encoding="utf-8")
        monkeypatch.chdir(tmp_path)
        return json.loads(Path("expected.json").read_bytes())

    return unpacked
