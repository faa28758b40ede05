import json
import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Unpacks a release's files into the working directory, and returns what they gave under that release."""

    def unpacked(version):
        with tarfile.open(Path(__file__).parent / "runs" / f"{version}.tar.xz") as archive:
            archive.extractall(tmp_path, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
        for recipe in tmp_path.glob("*/training_recipe.yaml"):  # FOLDER stands for the unpacked folder
            recipe.write_text(recipe.read_text().replace("FOLDER", str(tmp_path.resolve())), encoding="utf-8")
        monkeypatch.chdir(tmp_path)
        return json.loads(Path("expected.json").read_bytes())

    return unpacked
