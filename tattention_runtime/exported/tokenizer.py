"""An exported folder's tokenizer, with as much of transformers' interface as the readers in `data` use."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tattention_runtime.errors import one_line

from .folder import damaged


class PlainTokenizer:
    """The name of a special token in a text always stays text."""

    is_fast = True

    def __init__(self, folder: Path, description: dict[str, Any]) -> None:
        self.name_or_path, self.special_tokens_map = str(folder), description["special_tokens"]
        self.chat_template, self.all_special_ids = description["chat_template"], description["special_ids"]
        path = folder / description["file"]
        try:
            self.backend_tokenizer = backend = Tokenizer.from_file(str(path))
            if hasattr(backend, "compile"):  # Since tokenizers 1.0, only a compiled tokenizer encodes.
                backend = backend.compile()
                self._encode: Any = partial(backend.encode_batch, encode_special_tokens=True)
            else:
                backend.encode_special_tokens = True
                self._encode = backend.encode_batch_fast
        except Exception as error:  # The library raises plain Exception.
            raise damaged(path, one_line(error)) from error
        self._backend, self.get_vocab, self.size = backend, backend.get_vocab, backend.get_vocab_size()
        self.all_special_tokens = self.convert_ids_to_tokens(self.all_special_ids)
        if {name for name in self.special_tokens_map.values() if isinstance(name, str)} - {*self.all_special_tokens}:
            raise damaged(path, "its special tokens are not those described")
        self.eos_token_id, self.sep_token_id, self.bos_token_id, self.unk_token_id = (
            backend.token_to_id(self.special_tokens_map.get(f"{role}_token", ""))
            for role in ("eos", "sep", "bos", "unk")
        )

    def __call__(self, texts: list[str], add_special_tokens: bool = True, **_: Any) -> dict[str, list[list[int]]]:
        return {"input_ids": [encoding.ids for encoding in self._encode(texts, add_special_tokens=add_special_tokens)]}

    def encode(self, text: str, add_special_tokens: bool = True, **_: Any) -> list[int]:
        return self([text], add_special_tokens)["input_ids"][0]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True, **_: Any) -> str:
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [str(self._backend.id_to_token(token_id)) for token_id in ids]

    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int | None]:
        ids = map(self._backend.token_to_id, tokens)
        return [self.unk_token_id if token_id is None else token_id for token_id in ids]

    def get_chat_template(self) -> str:
        return self.chat_template
