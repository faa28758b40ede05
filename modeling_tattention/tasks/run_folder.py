"""The output folder of a training run: what may be written there, and what can be resumed from it."""

import json
import re
import shutil
import tempfile
from pathlib import Path

from transformers import FeatureExtractionMixin, PreTrainedModel, PreTrainedTokenizerBase

from modeling_tattention.configuration.recipe import Recipe, load_recipe
from modeling_tattention.errors import InputError

RECIPE_FILE = "training_recipe.yaml"
METRICS_FILE = "metrics.json"
PLOT_FILE = "loss.png"
CONFUSION_FILE = "confusion_matrix.png"
# The parts of a saved model. Left behind by an earlier one, any of them would be loaded along with the new one.
MODEL_FILE = re.compile(
    r"(config|generation_config|adapter_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|(model(-\d{5}-of-\d{5})?\.safetensors|pytorch_model(-\d{5}-of-\d{5})?\.bin)(\.index\.json)?"
    r"|chat_template\.jinja|preprocessor_config\.json"
)
SOURCE_FILES = {path.name for path in Path(__file__).parents[1].glob("[a-z]*_*.py")}  # saved along with a model

Preprocessor = PreTrainedTokenizerBase | FeatureExtractionMixin


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: the output must be a folder, but this is a file")

    def refuse_if_used(self) -> None:
        ours = {METRICS_FILE, PLOT_FILE, CONFUSION_FILE, *SOURCE_FILES}
        taken = [*self._model_files(), *self._checkpoints(), *(path for path in self._entries() if path.name in ours)]
        recipe = self.path / RECIPE_FILE
        if recipe.is_file() and b"data_fingerprint" not in recipe.read_bytes():  # the user's own, not a failed run's
            taken.append(recipe)
        if taken:
            raise InputError(
                f"{self.path} already holds {taken[0].name}: "
                "pass --resume to go on training, --overwrite to replace it, or another --output"
            )

    def refuse_own_checkpoint(self, model: str) -> None:
        if Path(model).resolve() in [checkpoint.resolve() for checkpoint in self._checkpoints()]:
            raise InputError(f"--model {model} would be deleted with the run that it belongs to: use another --output")

    def last_checkpoint(self) -> tuple[Path, int]:
        """The newest checkpoint that was saved to the end, and its step. Trainer writes its state last."""
        for checkpoint in reversed(self._checkpoints()):
            try:
                return checkpoint, json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]
            except (OSError, ValueError):
                continue
        raise InputError(f"{self.path} holds no checkpoint to resume from")

    def saved_recipe(self) -> Recipe:
        if not (self.path / RECIPE_FILE).is_file():
            raise InputError(f"{self.path} holds no run to resume (it has no {RECIPE_FILE})")
        return load_recipe(self.path / RECIPE_FILE)

    def begin(self, recipe: Recipe, after_step: int) -> None:
        """Records the run, and clears later checkpoints. An earlier model stays until the new one is complete."""
        self.path.mkdir(parents=True, exist_ok=True)
        for checkpoint in self._checkpoints():
            if _step_of(checkpoint) > after_step:
                shutil.rmtree(checkpoint)
        recipe.save(self.path / RECIPE_FILE)

    def save_model(self, model: PreTrainedModel, preprocessor: Preprocessor) -> None:
        """Writes everything beside the old model first, so that a failed save does not cost it."""
        with tempfile.TemporaryDirectory(dir=self.path, prefix=".saving-") as draft:
            model.save_pretrained(draft)
            preprocessor.save_pretrained(draft)
            stale = [path for path in self._model_files() if not Path(draft, path.name).exists()]
            for path in Path(draft).iterdir():
                if path.is_dir():
                    shutil.copytree(path, self.path / path.name, dirs_exist_ok=True)
                else:
                    path.replace(self.path / path.name)
            for path in stale:
                path.unlink()
            (self.path / CONFUSION_FILE).unlink(missing_ok=True)  # it shows the earlier model

    def _entries(self) -> list[Path]:
        return sorted(self.path.glob("*"))

    def _model_files(self) -> list[Path]:
        return [path for path in self._entries() if MODEL_FILE.fullmatch(path.name)]

    def _checkpoints(self) -> list[Path]:
        named = [path for path in self._entries() if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
        return sorted(filter(Path.is_dir, named), key=_step_of)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
