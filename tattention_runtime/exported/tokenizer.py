"""An exported folder's tokenizer, with as much of transformers' interface as the readers in `data` use."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from tattention_runtime.errors import InputError, one_line

from .folder import damaged


class PlainTokenizer:
    """The name of a special token in a text always stays text."""

    is_fast = True

    def __init__(self, folder: Path, description: dict[str, Any]) -> None:
        self.name_or_path, self.special_tokens_map = str(folder), description["special_tokens"]
        try:
            self.backend_tokenizer = backend = Tokenizer.from_file(str(folder / description["file"]))
        except Exception as error:  # the library raises plain Exception
            raise InputError(f"{folder / description['file']}: cannot be read ({one_line(error)})") from error
        backend.encode_special_tokens = True
        self.chat_template = description["chat_template"]
        self.eos_token_id, self.sep_token_id, self.bos_token_id, self.unk_token_id = (
            backend.token_to_id(self.special_tokens_map.get(f"{role}_token", ""))
            for role in ("eos", "sep", "bos", "unk")
        )
        self.all_special_ids = description["special_ids"]
        self.all_special_tokens = self.convert_ids_to_tokens(self.all_special_ids)
        if None in map(backend.id_to_token, self.all_special_ids) or any(
            isinstance(token, str) and backend.token_to_id(token) not in self.all_special_ids
            for token in self.special_tokens_map.values()
        ):
            raise damaged(folder / description["file"], "its special tokens are not those described")
        self.get_vocab = backend.get_vocab

    def __call__(self, texts: list[str], add_special_tokens: bool = True, **_: Any) -> dict[str, list[list[int]]]:
        encodings = self.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return {"input_ids": [encoding.ids for encoding in encodings]}

    def encode(self, text: str, add_special_tokens: bool = True, max_length: int | None = None, **_: Any) -> list[int]:
        backend = self.backend_tokenizer
        encoding = backend.encode(text, add_special_tokens=False)
        if max_length is not None:
            encoding.truncate(max_length - add_special_tokens * backend.num_special_tokens_to_add(False))
        return backend.post_process(encoding, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int], **_: Any) -> str:
        return self.backend_tokenizer.decode(ids, skip_special_tokens=True)

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [str(self.backend_tokenizer.id_to_token(token_id)) for token_id in ids]

    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int | None]:
        ids = map(self.backend_tokenizer.token_to_id, tokens)
        return [self.unk_token_id if token_id is None else token_id for token_id in ids]

    def get_chat_template(self) -> str:
        return self.chat_template

    def pieces(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """The text of the `ids` that follow `prompt`, as soon as they make whole characters."""
        stream, unwritten = DecodeStream(prompt, skip_special_tokens=True), []
        for token_id in ids:
            unwritten.append(token_id)
            try:
                text = stream.step(self.backend_tokenizer, token_id)
            except Exception:  # of no finer type: a stray byte spoils its whole run of byte tokens, written ones too
                stream, text = DecodeStream(unwritten, skip_special_tokens=True), self.decode(unwritten)
            if text:
                unwritten = []
                yield text
