"""The output folder of a training run: what may be written there, and what can be resumed from it."""

import hashlib
import json
import logging
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers import FeatureExtractionMixin, PreTrainedModel, PreTrainedTokenizerBase

from modeling_tattention.configuration.recipe import Recipe, load_recipe
from modeling_tattention.errors import InputError, one_line
from modeling_tattention.models.common.source import flat_source, is_saved_source

logger = logging.getLogger(__name__)

RECIPE_FILE = "training_recipe.yaml"
CARD_FILE = "README.md"
SEAL = "<!-- Written by tattention, which replaces this card only while it is unedited: {} -->\n"
DRAFT = ".saving-"
FAILED_WRITE = re.compile("No space left|not enough space|quota exceeded|File too large|failed writing|unexpected pos")
METRICS_FILE = "metrics.json"
PLOT_FILE = "loss.png"
CONFUSION_FILE = "confusion_matrix.png"
# The parts of a saved model. Left behind by an earlier one, any of them would be loaded along with the new one.
MODEL_FILE = re.compile(
    r"(config|generation_config|adapter_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|(model(-\d{5}-of-\d{5})?\.safetensors|pytorch_model(-\d{5}-of-\d{5})?\.bin)(\.index\.json)?"
    r"|chat_template\.jinja|preprocessor_config\.json"
)
FAMILIES = ("t_attention", "wiener", "reservoir")

Preprocessor = PreTrainedTokenizerBase | FeatureExtractionMixin


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: the output must be a folder, but this is a file")

    def refuse_if_used(self) -> None:
        ours = {METRICS_FILE, PLOT_FILE, CONFUSION_FILE}.union(*map(flat_source, FAMILIES))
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

    def last_checkpoint(self) -> tuple[Path | None, int]:
        """The newest whole checkpoint and its step; or none, if the run was cut off before it had saved anything."""
        damaged: list[Path] = []
        for checkpoint in reversed(self._checkpoints()):
            try:  # Trainer writes its state last
                step = json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]
            except (OSError, ValueError):
                continue
            if (file := _damaged_file(checkpoint)) is None:
                if damaged:
                    logger.warning("%s is missing, damaged or cut short; going on from step %d", damaged[0], step)
                return checkpoint, step
            damaged.append(file)
        if damaged:
            raise InputError(f"{damaged[0]} is missing, damaged or cut short, and there is no earlier checkpoint")
        if (self.path / RECIPE_FILE).is_file() and not self._model_files():
            return None, 0
        raise InputError(f"{self.path} holds no checkpoint to resume from; to start anew, leave out --resume")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Names a failed write, which each library reports as an exception type of its own."""
        try:
            yield
        except Exception as error:
            if isinstance(error, InputError) or not FAILED_WRITE.search(str(error)):
                raise
            raise InputError(
                f"{self.path}: cannot save; is the disk full? Earlier checkpoints are unharmed: make room, and run "
                f"again with --resume ({one_line(error, 200)})"
            ) from error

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
        recipe.save(self.path / f"{DRAFT}{RECIPE_FILE}")
        (self.path / f"{DRAFT}{RECIPE_FILE}").replace(self.path / RECIPE_FILE)

    def save_model(self, model: PreTrainedModel, preprocessor: Preprocessor) -> None:
        """Writes everything beside the old model first, so that a failed save does not cost it."""
        for left_by_a_kill in self.path.glob(f"{DRAFT}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        with self.writing(), tempfile.TemporaryDirectory(dir=self.path, prefix=DRAFT) as draft:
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
            if not self._has_users_card():  # and so do the card's scores
                (self.path / CARD_FILE).unlink(missing_ok=True)

    def save_card(self, text: str) -> None:
        path = self.path / CARD_FILE
        if self._has_users_card():
            logger.warning("%s was written or edited by someone else, so it is kept without new results", path)
        else:
            path.write_bytes((text + _seal(text)).encode(errors="replace"))

    def _has_users_card(self) -> bool:
        path = self.path / CARD_FILE
        card = path.read_bytes().decode(errors="replace") if path.exists() else ""
        text = card[: -len(_seal(""))]
        return card not in ("", text + _seal(text))

    def shareable_files(self) -> list[str]:
        """The model and what describes it. Not the recipe, which names local paths, nor anything of the user's."""
        records = [self.path / name for name in (CARD_FILE, METRICS_FILE, PLOT_FILE, CONFUSION_FILE)]
        return sorted(path.name for path in (*self._model_files(), *filter(Path.is_file, records)))

    def _entries(self) -> list[Path]:
        return sorted(self.path.glob("*"))

    def _model_files(self) -> list[Path]:
        return [path for path in self._entries() if MODEL_FILE.fullmatch(path.name) or is_saved_source(path)]

    def _checkpoints(self) -> list[Path]:
        named = [path for path in self._entries() if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
        return sorted(filter(Path.is_dir, named), key=_step_of)


def _seal(text: str) -> str:
    return SEAL.format(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12])


def _damaged_file(checkpoint: Path) -> Path | None:
    for path in list(checkpoint.glob("*.safetensors")) or [checkpoint / "model.safetensors"]:
        try:
            safe_open(path, "pt")  # checks the file's length against its header
        except (OSError, SafetensorError):
            return path
    return next((path for path in checkpoint.glob("*.pt*") if not zipfile.is_zipfile(path)), None)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
