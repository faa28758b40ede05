"""The output folder of a training run: what may be written there, and what can be resumed from it."""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from transformers import FeatureExtractionMixin, PreTrainedModel, PreTrainedTokenizerBase

from modeling_tattention.configuration.recipe import Recipe, load_recipe
from modeling_tattention.models.common.pretrained import share_weights
from modeling_tattention.models.common.source import flat_source, is_saved_source
from modeling_tattention.training.options import reported_as
from tattention_runtime.data.files import user_path
from tattention_runtime.data.sources import RUN_LIST, RUN_RECIPE, holds_export, holds_output
from tattention_runtime.errors import InputError, one_line
from tattention_runtime.plot import CONFUSION_FILE, holds_our_confusion_plot

logger = logging.getLogger(__name__)

RECIPE_FILE = RUN_RECIPE
LOCK_FILE = ".tattention-lock"
CARD_FILE = "README.md"
SEAL = "<!-- Written by tattention, which replaces this card only while it is unedited: {} -->\n"
DRAFT = ".saving-"
FAILED_WRITE = re.compile("No space left|not enough space|quota exceeded|File too large|failed writing|unexpected pos")
METRICS_FILE = "metrics.json"
PLOT_FILE = "loss.png"
# The usual parts of a saved model. Left behind by an earlier one, any of them would be loaded along with the new one.
MODEL_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|preprocessor_config)\.json"
    r"|model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|chat_template\.jinja"
)
TRAINER_FILE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args|pytorch_model_fsdp)(_\d+)?(\.pth?|\.bin)?"
    r"|trainer_state\.json|global_step\d+|latest|zero_to_fp32\.py|\..*"
)
RECORDS = (RECIPE_FILE, METRICS_FILE, PLOT_FILE)
FAMILIES = ("t_attention", "wiener", "reservoir")
MODEL_TYPES = ("t_attention", "wiener", "reservoir_attention")

Preprocessor = PreTrainedTokenizerBase | FeatureExtractionMixin


class RunFolder:
    """A run lists the files that it writes, and a later one replaces or removes no others."""

    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: the output must be a folder, but this is a file")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out until this process leaves or dies. A folder made for the lock alone is removed again."""
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        nearest = made[-1].parent if made else self.path
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{self.path}: cannot be written, since {nearest} is not a writable folder")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK_FILE)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"{self.path} is in use by another run: wait for it, or use another --output") from None
        except (NotImplementedError, OSError) as error:  # as on some clusters' file systems
            logger.warning("%s cannot be locked against a second run (%s)", self.path, one_line(error))
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes no open file, but there the release does
                (self.path / LOCK_FILE).unlink()
            lock.release()
            with suppress(OSError):
                for path in made:
                    path.rmdir()

    def check_new_run(self, overwrite: bool) -> None:
        if holds_export(self.path):
            raise InputError(f"{self.path} holds an exported model: use another --output")
        loaded_along = (path.name for path in self._entries() if MODEL_FILE.fullmatch(path.name))
        self._refuse_others({*RECORDS, *loaded_along, "adapter_config.json"}.union(*map(flat_source, FAMILIES)), -1)
        taken = [*self._model_files(), *self._checkpoints()]
        if taken and not overwrite:
            raise InputError(
                f"{self.path} already holds {taken[0].name}: "
                "pass --resume to go on training, --overwrite to replace it, or another --output"
            )

    def refuse_among_data(self, source: str) -> None:
        """Readers pass over a run's folder, so data that lay in it would be read by the first run only."""
        own, data = self.path.resolve(), user_path(source).resolve()
        if own.is_relative_to(data) and (own == data or not holds_output(own)) and any(own.glob("[!.]*")):
            raise InputError(f"{self.path} holds some of the data in {source}: use another --output")

    def rehearse(self, model: PreTrainedModel, preprocessor: Preprocessor, after_step: int) -> set[str]:
        """Saves all but the weights elsewhere, to find now what would fail at the end. Returns the files' names."""
        with tempfile.TemporaryDirectory() as trial, reported_as("the model could not be saved"):
            for part in (model.config, getattr(model, "generation_config", None), preprocessor):
                if part is not None:
                    part.save_pretrained(trial)
            names = {path.name for path in Path(trial).iterdir()}
        self._refuse_others(names | {METRICS_FILE}, after_step)
        return names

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
        if self._model_files():
            raise self._nothing_to_resume()
        return None, 0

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
            raise self._nothing_to_resume(f" (it has no {RECIPE_FILE})")
        return load_recipe(self.path / RECIPE_FILE)

    def begin(self, recipe: Recipe, after_step: int, names: Collection[str]) -> None:
        """Records the run and the files that it will write, and clears later checkpoints. An earlier model stays until
        the new one is complete."""
        self._list({*self._written(), *names, RECIPE_FILE})
        for checkpoint in self._checkpoints(after_step):
            shutil.rmtree(checkpoint)
        recipe.save(self.path / f"{DRAFT}{RECIPE_FILE}")
        (self.path / f"{DRAFT}{RECIPE_FILE}").replace(self.path / RECIPE_FILE)

    def thin_checkpoints(self, limit: int, newest: int, best: int | None) -> None:
        """Removes the oldest beyond `limit`. One that a user has added a file to is theirs, and does not count."""
        saved = {path.name for path in (self.path / f"checkpoint-{newest}").iterdir()}
        own = [path for path in self._checkpoints() if not (path.is_symlink() or _others_in(path, saved))]
        for checkpoint in [path for path in own if _step_of(path) not in (newest, best)][: max(0, len(own) - limit)]:
            shutil.rmtree(checkpoint, ignore_errors=True)

    def save_model(self, model: PreTrainedModel, preprocessor: Preprocessor, records: Collection[str] = ()) -> None:
        """Writes everything beside the old model first, so that a failed save does not cost it. Then removes what
        belongs to the old one, but for the `records` of this run."""
        for left_by_a_kill in self.path.glob(f"{DRAFT}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        with self.writing(), tempfile.TemporaryDirectory(dir=self.path, prefix=DRAFT) as draft:
            model.save_pretrained(draft)
            preprocessor.save_pretrained(draft)
            share_weights(draft)
            old, new = self._written(), {path.name for path in Path(draft).iterdir()}
            self._list(old | new)
            for name in new:
                shutil.rmtree(self.path / name, ignore_errors=True)  # only a folder cannot be replaced
                Path(draft, name).replace(self.path / name)
        if RECIPE_FILE not in records:  # no run goes with this model, and so no checkpoints
            for checkpoint in self._checkpoints():
                shutil.rmtree(checkpoint)
        for path in self._entries():
            if path.name in old - new - set(records):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not self._has_users_card():  # its scores are the old model's
            (self.path / CARD_FILE).unlink(missing_ok=True)
        self._list({*new, *records})

    def save_metrics(self, metrics: dict[str, Any]) -> None:
        self._list({*self._written(), METRICS_FILE})
        (self.path / METRICS_FILE).write_text(json.dumps(metrics, indent=2) + "\n")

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
        names = {*self._written(), CARD_FILE} - {RECIPE_FILE}
        paths = [path for path in self._entries() if path.name in names]
        files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
        return [file.relative_to(self.path).as_posix() for file in files]

    def _written(self) -> set[str]:
        """The names in the folder that are a run's or a conversion's."""
        config, present = self._config(), {path.name for path in self._entries()}
        model_type = config.get("model_type")
        if not (self._has_run() or model_type in MODEL_TYPES):
            return set()
        names = {path.name for path in self._entries() if is_saved_source(path)}
        is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
        if (model_type == "reservoir_attention" or is_classifier) and holds_our_confusion_plot(self.path):
            names.add(CONFUSION_FILE)
        if (self.path / RUN_LIST).is_file():
            return names | set((self.path / RUN_LIST).read_text(encoding="utf-8").splitlines())
        # The first release kept no list, and nor does `save_pretrained`.
        names |= set(filter(MODEL_FILE.fullmatch, present if model_type else ()))
        return names | set(RECORDS if self._has_run() else ())

    def _list(self, names: Collection[str]) -> None:
        draft = self.path / f"{DRAFT}list"
        draft.write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")
        draft.replace(self.path / RUN_LIST)

    def _has_run(self) -> bool:
        """A recipe of the user's own has no fingerprint."""
        return (self.path / RECIPE_FILE).is_file() and b"data_fingerprint" in (self.path / RECIPE_FILE).read_bytes()

    def _config(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / "config.json").read_bytes()))
        return {}

    def _refuse_others(self, names: set[str], after_step: int) -> None:
        """Refuses a file that no run wrote, if it has one of `names` or lies in a checkpoint that would be cleared."""
        written = self._written()
        if after_step > 0 and not (self.path / RUN_LIST).exists() and self._model_files():
            written |= names  # a run of the first release is saving its own tokenizer again
        # The file system is asked, since on macOS and Windows it takes Metrics.json for metrics.json.
        others = [self.path / name for name in sorted(names - written) if os.path.lexists(self.path / name)]
        for checkpoint in self._checkpoints(after_step):
            if checkpoint.is_symlink() or not self._has_run():
                others.append(checkpoint)
            others += _others_in(checkpoint, written | names)
        if others:
            raise InputError(
                f"{self.path} already holds {others[0].relative_to(self.path)}, which no run wrote and none may "
                "replace: move it, or use another --output"
            )

    def _nothing_to_resume(self, cause: str = "") -> InputError:
        return InputError(f"{self.path} holds no checkpoint to resume from{cause}; to start anew, leave out --resume")

    def _entries(self) -> list[Path]:
        return sorted(self.path.glob("*"))

    def _model_files(self) -> list[Path]:
        names = self._written() - set(RECORDS)
        return [path for path in self._entries() if path.name in names]

    def _checkpoints(self, after_step: int = -1) -> list[Path]:
        named = [path for path in self._entries() if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
        return sorted((path for path in named if path.is_dir() and _step_of(path) > after_step), key=_step_of)


def _others_in(checkpoint: Path, saved: set[str]) -> list[Path]:
    """What is neither Trainer's nor among the names that are `saved` with the model."""
    unknown = (path for path in checkpoint.iterdir() if path.name not in saved - set(RECORDS))
    return [path for path in unknown if not _is_saved_by_trainer(path)]


def _is_saved_by_trainer(path: Path) -> bool:
    is_named_so = MODEL_FILE.fullmatch(path.name) or TRAINER_FILE.fullmatch(path.name)
    return bool(is_named_so) or is_saved_source(path) or path.lstat().st_size == 0  # as a kill or a full disk leaves it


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
