"""Uploads a trained model to the Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from modeling_tattention.training.folder import RunFolder
from tattention_runtime.errors import InputError, one_line

logger = logging.getLogger(__name__)

PUBLIC = "--private was given, but the repository exists and is public"
# Not every tokenizer saves these. Left by an earlier model, they would change the new one's without a word.
LOADED_ALONG = ["chat_template.jinja", "special_tokens_map.json", "added_tokens.json"]


def check_access(repo_id: str, private: bool) -> None:
    """Finds before training what would stop the upload, and creates nothing."""
    with _reported(f"--push-to-hub {one_line(repo_id)}"):
        validate_repo_id(repo_id)
        if get_token() is None:
            raise ValueError("not logged in: run `hf auth login`, or set HF_TOKEN")
        api = HfApi()
        user = api.whoami()
        owner, _, name = repo_id.rpartition("/")
        role = user.get("auth", {}).get("accessToken", {}).get("role")  # a fine-grained token may hide organisations
        owners = [account["name"].lower() for account in (user, *user.get("orgs", ()))]
        if role == "read":
            raise ValueError("your token may only read: log in with one that may write")
        if role == "write" and owner and owner.lower() not in owners:
            raise ValueError(f"you are {user['name']}, and no member of {owner}")
        with suppress(RepositoryNotFoundError):
            if private and api.model_info(f"{owner or user['name']}/{name}").private is False:
                raise ValueError(PUBLIC)


def push_folder(output: str, repo_id: str, private: bool) -> None:
    folder, api = RunFolder(output), HfApi()
    with _reported(f"the model is saved in {folder.path}, but was not uploaded to {repo_id}"):
        repo = api.create_repo(repo_id, private=private or None, exist_ok=True)
        if private and not api.model_info(repo.repo_id).private:
            raise ValueError(PUBLIC)
        files = folder.shareable_files()
        api.upload_folder(
            repo_id=repo.repo_id, folder_path=folder.path, allow_patterns=files, delete_patterns=LOADED_ALONG
        )
    logger.info("uploaded the model to %s", repo)


@contextmanager
def _reported(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client passes on the exceptions of its HTTP library
        raise InputError(f"{context}: {one_line(error)}") from error
