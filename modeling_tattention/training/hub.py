"""Uploads a trained model to the Hub."""

import logging
import re
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from modeling_tattention.models.common.source import is_saved_source
from modeling_tattention.training.folder import MODEL_FILE, RunFolder
from modeling_tattention.training.options import reported_as
from tattention_runtime.errors import one_line

logger = logging.getLogger(__name__)

PUBLIC = "--private was given, but the repository exists and is public"
MAY_WRITE = {"repo.write", "repo.content.write"}  # unlike "discussion.write" or "inference.serverless.write"
# Parts of an earlier model that are loaded only on request, as with `use_safetensors=False`, or by other tools.
EARLIER_PART = re.compile(
    r"(adapter|pytorch)_model(-\d+-of-\d+)?\.(bin|safetensors)(\.index\.json)?"
    r"|vocab\.(json|txt)|merges\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model|(source|target)\.spm|tekken\.json"
)


def check_access(repo_id: str, private: bool) -> None:
    """Finds before training what would stop the upload, and creates nothing."""
    with reported_as(f"--push-to-hub {one_line(repo_id)}", Exception):
        validate_repo_id(repo_id)
        if get_token() is None:
            raise ValueError("not logged in: run `hf auth login`, or set HF_TOKEN")
        api = HfApi()
        user = api.whoami()
        repo_id = repo_id if "/" in repo_id else f"{user['name']}/{repo_id}"
        try:
            api.auth_check(repo_id, write=True)
        except RepositoryNotFoundError:
            return _check_may_create(user, owner=repo_id.partition("/")[0])
        if private and api.model_info(repo_id).private is False:
            raise ValueError(PUBLIC)


def _check_may_create(user: dict[str, Any], owner: str) -> None:
    """The Hub has no check for a repository that does not exist yet, so this goes by what it says of the login."""
    token = user.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read":
        raise ValueError("your token may only read: log in with one that may write")
    if scopes := token.get("fineGrained"):
        granted = [scope["entity"] for scope in scopes.get("scoped", ()) if MAY_WRITE & set(scope["permissions"])]
    else:
        granted = [user, *(org for org in user.get("orgs", ()) if org.get("roleInOrg") != "read")]
    if owner.lower() not in [account.get("name", "").lower() for account in granted]:
        raise ValueError(f"you are {user['name']}, and this login may not create a repository for {owner}")


def push_folder(output: str | Path, repo_id: str, private: bool) -> None:
    """Replaces the repository's model in one commit, and leaves its other files alone."""
    folder, api = RunFolder(output), HfApi()
    # The Hub's client passes on the exceptions of its HTTP library.
    with reported_as(f"the model is saved in {folder.path}, but was not uploaded to {repo_id}", Exception):
        repo = api.create_repo(repo_id, private=private or None, exist_ok=True)
        if private and not api.model_info(repo.repo_id).private:
            raise ValueError(PUBLIC)
        files = folder.shareable_files()
        others = [name for name in api.list_repo_files(repo.repo_id) if name not in files]
        stale = [CommitOperationDelete(name) for name in others if _is_of_a_model(api, repo.repo_id, name)]
        added = [CommitOperationAdd(name, folder.path / name) for name in files]
        api.create_commit(repo.repo_id, [*stale, *added], commit_message="Upload the model")
    logger.info("uploaded the model to %s", repo)


def _is_of_a_model(api: HfApi, repo_id: str, name: str) -> bool:
    if name.endswith(".py") and "/" not in name:
        with tempfile.TemporaryDirectory() as cache:
            return is_saved_source(Path(api.hf_hub_download(repo_id, name, local_dir=cache)))
    return bool(MODEL_FILE.fullmatch(name.partition("/")[0]) or EARLIER_PART.fullmatch(name))
