"""What all our models share: saving with their source, tying, and who initialises a module's weights."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import PreTrainedModel
from transformers.utils.deprecation import deprecate_kwarg

from .private_tables import offer_architecture
from .source import IS_PACKAGED, SavesOwnSource, is_our_class

accept_old_cache_name = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")  # as transformers' models do
# With these beside a whole model, `from_pretrained` applies the adapter, or loads the model that the adapter names.
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]
_is_in_model = ContextVar("is_in_model", default=False)


class PortableModel(SavesOwnSource, PreTrainedModel):
    """A model whose checkpoints load without this package, whichever class saved them."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not IS_PACKAGED and is_our_class(cls):  # a server runs the checkpoint's source, and never this package
            offer_architecture(cls)

    def __init__(self, config: Any) -> None:
        config.validate_architecture()  # fields set after construction, as by `from_pretrained`, are unchecked
        super().__init__(config)

    def save_pretrained(self, save_directory: str | PathLike, *args: Any, **kwargs: Any) -> None:
        """Also moves an earlier adapter in the folder to `earlier_adapter/`, unless this model is saved as one."""
        super().save_pretrained(save_directory, *args, **kwargs)
        share_weights(save_directory, kwargs.get("variant"))
        for name in () if self._hf_peft_config_loaded else ADAPTER_FILES:
            if (path := Path(save_directory, name)).exists():
                (aside := path.with_name("earlier_adapter")).mkdir(exist_ok=True)
                with suppress(FileNotFoundError):  # another rank was quicker
                    path.replace(aside / name)

    def _upload_modified_files(self, working_dir: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        """Ends every push of a model. It also deletes an earlier adapter, which the repository's history keeps."""
        commit = super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)
        hub, revision = HfApi(token=kwargs.get("token")), commit.pr_revision or kwargs.get("revision")
        if not self._hf_peft_config_loaded and hub.file_exists(repo_id, ADAPTER_FILES[0], revision=revision):
            return hub.delete_files(repo_id, ADAPTER_FILES, revision=revision)
        return commit

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no continuous batching: use generate() on a padded batch")

    def post_init(self) -> None:
        super().post_init()
        has_tied_head = "lm_head.weight" in (self._tied_weights_keys or ()) and self.get_output_embeddings() is not None
        if has_tied_head and getattr(self.config, "tie_word_embeddings", False):
            # Loading shards a model before it ties it. FSDP2 then takes the tied matrix for two, and if its rows do not
            # divide among the ranks, one of them misses every update. So it is tied now, and sharded with the root.
            self.get_output_embeddings().weight = self.get_input_embeddings().weight
            self.fsdp_plan.pop("lm_head", None)


def share_weights(folder: str | PathLike, variant: str | None = None) -> None:
    """Gives the weights the permissions of the config. safetensors leaves them readable by their owner alone."""
    stem = re.escape(f"model.{variant}" if variant else "model")
    for path in Path(folder).glob("*.safetensors"):
        if re.fullmatch(rf"{stem}(-\d+-of-\d+)?", path.stem):
            with suppress(OSError):  # not every file system has permissions
                shutil.copymode(path.with_name("config.json"), path)


@contextmanager
def initialised_by_model() -> Iterator[None]:
    """Modules that are built inside leave their weights to `post_init`, so that a seed draws each only once."""
    before = _is_in_model.set(True)
    try:
        yield
    finally:
        _is_in_model.reset(before)


def init_if_standalone(module: Any) -> None:
    if not _is_in_model.get():
        module.reset_parameters()
