"""Whether a model's texts open with the token, such as BOS, that its tokenizer puts before them.

They do, unless the recipe's `data.bos` is false. The first release left the token out, and had no such field.
"""

from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from modeling_tattention.configuration.recipe import load_recipe
from modeling_tattention.training.folder import RECIPE_FILE
from modeling_tattention.training.run import Run
from tattention_runtime.data.text.encoding import opening_id
from tattention_runtime.errors import InputError


def with_opener(run: Run, tokenizer: PreTrainedTokenizerBase) -> tuple[Run, int | None]:
    """Returns the run with the choice in its recipe, and the token. A resumed run goes on as it began.

    Where the user declines the token, the tokenizer stops adding it.
    """
    opener, wanted = opening_id(tokenizer), run.recipe.data.get("bos")
    if opener is not None and wanted is False and tokenizer.is_fast:  # an upload or a checkpoint has no recipe
        tokenizer.backend_tokenizer.post_processor = None
    if opener is None or (run.resumed if wanted is None else not wanted):
        return run, None
    return run.amended(data={"bos": True}), opener


def trained_opener(source: str, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Returns the tokenizer's opening token, unless the recipe in the model's folder shows training without it."""
    with suppress(InputError):  # as when there is no recipe
        recipe = load_recipe(Path(source, RECIPE_FILE).expanduser())
        if recipe.task == "lm" and recipe.data_fingerprint and not recipe.data.get("bos", recipe.pretrained):
            return None
    return opening_id(tokenizer)
