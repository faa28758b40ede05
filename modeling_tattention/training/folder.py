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
from tattention_runtime.file_list import DRAFT, add_to_list, listed_in, moving

logger = logging.getLogger(__name__)

RECIPE_FILE, METRICS_FILE, PLOT_FILE = RECORDS = RUN_RECIPE, "metrics.json", "loss.png"
CONFIG_FILE, CARD_FILE, LOCK_FILE = "config.json", "README.md", ".tattention-lock"
NEW_RUN = ".tattention-new-run"  # where a run works until it can replace an earlier one
NEW_RECIPE = ".tattention-new-recipe"  # of a finished run that is being trained on, until its new model is saved
INCOMING = ".tattention-incoming"  # a complete model whose files are being moved into place
SEAL = "<!-- Written by tattention, which replaces this card only while it is unedited: {} -->\n"
FAILED_WRITE = re.compile("No space left|not enough space|quota exceeded|File too large|failed writing|unexpected pos")
WEIGHTS = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
# `from_pretrained` loads any of these that it finds, so one of an earlier model would change the new model.
MODEL_FILE = re.compile(
    r"((generation_|tokenizer_|processor_|preprocessor_|adapter_)?config|tokenizer|special_tokens_map|added_tokens)\.json"
    rf"|chat_template\.(jinja|json)|additional_chat_templates|custom_generate|{WEIGHTS}"
)
# What Trainer saves in a checkpoint besides the listed files.
TRAINER_FILE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args|pytorch_model_fsdp)(_\d+)?(\.pth?|\.bin)?"
    rf"|trainer_state\.json|global_step\d+|latest|zero_to_fp32\.py|\..*|{WEIGHTS}"
)
FAMILIES = ("t_attention", "wiener", "reservoir")

Preprocessor = PreTrainedTokenizerBase | FeatureExtractionMixin


class RunFolder:
    """A run lists the files that it writes, and a later one replaces or removes no others.

    `output` is the folder that the user named. If that holds an earlier run, the new one works in a folder inside it.
    """

    def __init__(self, path: str | Path, output: "RunFolder | None" = None) -> None:
        self.path, self.output, self.has_begun = user_path(path), output or self, False
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: the output must be a folder, but this is a file")

    def for_run(self, resume: bool) -> "RunFolder":
        """Returns the folder that a run works in."""
        inside = RunFolder(self.path / NEW_RUN, self)
        for folder in (inside, self):
            if (folder.path / INCOMING).exists():  # a kill came while the files were being moved
                with self.locked():
                    folder._take_over(folder.path / INCOMING)
        is_inside = (inside.path / RECIPE_FILE).is_file() if resume else self._taken()
        folder = inside if is_inside else self
        folder.has_begun = resume
        return folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out, and names a failed write. Work that succeeds replaces the earlier run at the end."""
        output = self.output.path
        made = [path for path in (output, *output.parents) if not path.exists()]
        nearest = made[-1].parent if made else output
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{output}: cannot be written, since {nearest} is not a writable folder")
        output.mkdir(parents=True, exist_ok=True)
        lock = FileLock(output / LOCK_FILE)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"{output} is in use by another run: wait for it, or use another --output") from None
        except (NotImplementedError, OSError) as error:  # as on some clusters' file systems
            logger.warning("%s cannot be locked against a second run (%s)", output, one_line(error))
        try:
            yield
            if self.output is not self:
                self.output.refuse_others(listed_in(self.path), after_step=-1)
                self.output._take_over(self.path)
        except Exception as error:  # each library reports a failed write as a type of its own
            if isinstance(error, InputError) or not FAILED_WRITE.search(str(error)):
                raise
            raise InputError(
                f"{output}: cannot save; is the disk full? What was saved before is unharmed: make room, and "
                f"{self.how_to_go_on()} ({one_line(error, 200)})"
            ) from error
        finally:
            _remove(*self.path.glob(f"{DRAFT}*"))
            if self.output is not self and not self._steps_saved():
                _remove(self.path)
            with suppress(OSError):  # Windows removes no open file, but there the release does
                (output / LOCK_FILE).unlink()
            lock.release()
            with suppress(OSError):
                for path in made:
                    path.rmdir()

    def how_to_go_on(self) -> str:
        if self.has_begun and self._steps_saved():
            return "run again with --resume" + " in place of --overwrite" * (self.output is not self)
        return "run again with --overwrite" if self.has_begun and self.output._taken() else "run the command again"

    def check_new_run(self, overwrite: bool) -> None:
        if holds_export(self.path):
            raise InputError(f"{self.path} holds an exported model: use another --output")
        if self._checkpoints() and RECIPE_FILE in self._names() - self._written():
            advice = "pass --resume to go on training, or use another --output"
            raise InputError(f"{self.path} holds a run with no list of its files, so none may be replaced: {advice}")
        self.refuse_others(set(RECORDS).union(*map(flat_source, FAMILIES)), after_step=-1)
        if (taken := self._taken()) and not overwrite:
            raise InputError(
                f"{self.path} already holds {taken[0].name}: "
                "pass --resume to go on training, --overwrite to replace it, or another --output "
                "(in Python: resume=True, overwrite=True or output=)"
            )

    def refuse_others(self, names: Collection[str], after_step: float) -> None:
        """Refuses a file that no run wrote, if it has one of `names`, would be loaded with the model, or lies in a
        checkpoint after that step."""
        unlisted = {*names, *filter(MODEL_FILE.fullmatch, self._names())} - self._written()
        # The file system is asked, since on macOS and Windows it takes Metrics.json for metrics.json.
        others = [self.path / name for name in sorted(unlisted) if os.path.lexists(self.path / name)]
        others += [path for checkpoint in self._checkpoints(after_step) for path in self._others_in(checkpoint)]
        if others:
            raise InputError(
                f"{self.path} already holds {others[0].relative_to(self.path)}, which no run wrote by its list in "
                f"{RUN_LIST}, so none may replace it: move it, or use another --output"
            )

    def refuse_among_data(self, source: str) -> None:
        """Readers pass over a run's folder, so data that lay in it would be read by the first run only."""
        own, data = self.path.resolve(), user_path(source).resolve()
        if own.is_relative_to(data) and (own == data or not holds_output(own)) and any(own.glob("[!.]*")):
            raise InputError(f"{self.path} holds some of the data in {source}: use another --output")

    def refuse_own_checkpoint(self, model: str) -> None:
        checkpoints = [*self._checkpoints(), *RunFolder(self.path / NEW_RUN)._checkpoints()]
        if Path(model).resolve() in [checkpoint.resolve() for checkpoint in checkpoints]:
            raise InputError(f"--model {model} would be deleted with the run that it belongs to: use another --output")

    def rehearse(self, model: PreTrainedModel, preprocessor: Preprocessor) -> set[str]:
        """Saves all but the weights elsewhere, to find now what would fail at the end. Returns the files' names."""
        with tempfile.TemporaryDirectory() as trial, reported_as("the model could not be saved"):
            for part in (model.config, getattr(model, "generation_config", None), preprocessor):
                if part is not None:
                    part.save_pretrained(trial)
            names = {path.name for path in Path(trial).iterdir()}
        if self.has_begun and RECIPE_FILE not in listed_in(self.path):  # the first release's runs kept no list
            add_to_list(self.path, {*names, *RECORDS, "model.safetensors"})
        self.output.refuse_others(names | {METRICS_FILE}, after_step=float("inf"))
        return names

    def saved_recipe(self) -> Recipe:
        for name in (NEW_RECIPE, RECIPE_FILE):
            if (self.path / name).is_file():
                return load_recipe(self.path / name)
        raise self._nothing_to_resume(f" (it has no {RECIPE_FILE})")

    def last_checkpoint(self) -> tuple[Path | None, int]:
        """Returns the newest whole checkpoint and its step; or none, if the run was cut off before it saved one."""
        damaged: list[Path] = []
        for checkpoint, step in reversed(self._steps_saved().items()):
            if (file := _damaged_file(checkpoint)) is None:
                if damaged:
                    logger.warning("%s is missing, damaged or cut short; going on from step %d", damaged[0], step)
                return checkpoint, step
            damaged.append(file)
        if damaged:
            raise InputError(f"{damaged[0]} is missing, damaged or cut short, and there is no earlier checkpoint")
        if self.output is self and (self.path / CONFIG_FILE).exists():
            raise self._nothing_to_resume()
        return None, 0

    def begin(self, recipe: Recipe, after_step: int, names: Collection[str]) -> None:
        """Records the run and the files that it will write, and clears what an abandoned attempt has left."""
        self.path.mkdir(exist_ok=True)
        _remove(*self._own_checkpoints(after_step), self.path / NEW_RUN)
        if after_step == 0:
            _remove(*(self.path / name for name in self._written() - {RECIPE_FILE}))
        add_to_list(self.path, {*names, RECIPE_FILE})
        recipe.save(draft := self.path / f"{DRAFT}{RECIPE_FILE}")
        draft.replace(self.path / NEW_RECIPE)
        if not (self.path / CONFIG_FILE).exists():  # or the recipe would not describe the model beside it
            (self.path / NEW_RECIPE).replace(self.path / RECIPE_FILE)
        self.has_begun = True

    def thin_checkpoints(self, limit: int, newest: int, best: int | None) -> None:
        """Removes the oldest beyond `limit`. One that a user has added a file to is theirs, and does not count."""
        own = self._own_checkpoints()
        _remove(*[path for path in own if _step_of(path) not in (newest, best)][: max(0, len(own) - limit)])

    def save_model(self, model: PreTrainedModel, preprocessor: Preprocessor) -> None:
        """Writes everything beside the old model first, so that a failed save does not cost it."""
        self.path.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=self.path, prefix=DRAFT))
        model.save_pretrained(draft)
        preprocessor.save_pretrained(draft)
        share_weights(draft)
        add_to_list(draft, RunFolder(draft)._names() | (listed_in(self.path) if self.has_begun else set()))
        self._take_over(draft)
        with suppress(FileNotFoundError):
            (self.path / NEW_RECIPE).replace(self.path / RECIPE_FILE)

    def save_metrics(self, metrics: dict[str, Any]) -> None:
        add_to_list(self.path, [METRICS_FILE])
        self._write(METRICS_FILE, json.dumps(metrics, indent=2) + "\n")

    def save_card(self, text: str) -> None:
        if self.output._has_users_card():
            logger.warning("%s is someone else's, so it is kept without new results", self.output.path / CARD_FILE)
        else:
            self._write(CARD_FILE, text + _seal(text))

    def shareable_files(self) -> list[str]:
        """The model and what describes it. Not the recipe, which names local paths, nor anything of the user's."""
        paths = [self.path / name for name in sorted({*self._written(), CARD_FILE} - {RECIPE_FILE})]
        files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
        return [file.relative_to(self.path).as_posix() for file in files]

    def _take_over(self, draft: Path) -> None:
        """Replaces the folder's own files by those of `draft`, by renaming alone. A failure undoes it all, and after a
        kill, `for_run` completes it. In between, the folder has no config, so that nobody loads a mixture."""
        incoming = self.path / INCOMING
        with moving() as move:
            if draft != incoming:
                move(draft, incoming)
            if (incoming / RUN_LIST).exists():  # it is the first to move in, once all that is old has moved out
                old = [*sorted(self._written()), *[CARD_FILE] * (not self._has_users_card())]
                if RECIPE_FILE in listed_in(incoming) and not (incoming / RECIPE_FILE).exists():  # the run goes on
                    old = [name for name in old if name not in (RECIPE_FILE, PLOT_FILE)]
                else:
                    old += [NEW_RUN, NEW_RECIPE, *(path.name for path in self._own_checkpoints())]
                for name in [CONFIG_FILE, *old, RUN_LIST]:
                    move(self.path / name, incoming / f"{DRAFT}old-{name}")
            new = [path.name for path in incoming.iterdir() if not path.name.startswith(DRAFT)]
            for name in sorted(new, key=lambda name: (name != RUN_LIST, name == CONFIG_FILE)):
                move(incoming / name, self.path / name)
        _remove(incoming)

    def _write(self, name: str, text: str) -> None:
        (draft := self.path / f"{DRAFT}{name}").write_bytes(text.encode(errors="replace"))
        draft.replace(self.path / name)

    def _has_users_card(self) -> bool:
        path = self.path / CARD_FILE
        card = path.read_bytes().decode(errors="replace") if path.exists() else ""
        text = card[: -len(_seal(""))]
        return card not in ("", text + _seal(text))

    def _names(self) -> set[str]:
        return {path.name for path in self.path.glob("*")}

    def _written(self) -> set[str]:
        """The names of the files that are ours. Source says so itself, since any `save_pretrained` renews it."""
        listed = listed_in(self.path)
        return {name for name in self._names() if name in listed or is_saved_source(self.path / name)}

    def _taken(self) -> list[Path]:
        """The model and the checkpoints that a new run would replace."""
        return [*(self.path / name for name in sorted(self._written() - set(RECORDS))), *self._checkpoints()]

    def _checkpoints(self, after_step: float = -1) -> list[Path]:
        named = [self.path / name for name in self._names() if re.fullmatch(r"checkpoint-[0-9]+", name)]
        return sorted((path for path in named if path.is_dir() and _step_of(path) > after_step), key=_step_of)

    def _own_checkpoints(self, after_step: int = -1) -> list[Path]:
        return [path for path in self._checkpoints(after_step) if not self._others_in(path)]

    def _others_in(self, checkpoint: Path) -> list[Path]:
        listed = listed_in(self.path)
        if checkpoint.is_symlink() or RECIPE_FILE not in listed:
            return [checkpoint]
        unlisted = (path for path in checkpoint.iterdir() if path.name not in listed - set(RECORDS))
        return [path for path in unlisted if not TRAINER_FILE.fullmatch(path.name)]

    def _steps_saved(self) -> dict[Path, int]:
        """The checkpoints that Trainer finished, with their steps. It writes its state last."""
        steps = {}
        for checkpoint in self._checkpoints():
            with suppress(OSError, ValueError):
                steps[checkpoint] = json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]
        return steps

    def _nothing_to_resume(self, cause: str = "") -> InputError:
        advice = "pass --overwrite in place of --resume" if self._taken() else "leave out --resume"
        return InputError(f"{self.path} holds no checkpoint to resume from{cause}; to start anew, {advice}")


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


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
