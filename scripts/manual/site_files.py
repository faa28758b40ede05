"""MkDocs' hook. The site is laid out as the repository is, so that the same links work in both."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
LINKED_SCRIPT = re.compile(r"\]\((?:\.\./)*(scripts/[\w/]+\.py|examples/\w+\.mjs)\)")


def on_files(files: Any, config: Any) -> Any:
    paths = {ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("model_cards/*.md"), *ROOT.glob("docs/**/*.*")}
    texts = [path.read_text(encoding="utf-8") for path in paths if path.suffix == ".md"]
    paths |= {ROOT / script for text in texts for script in LINKED_SCRIPT.findall(text)}
    ours = [File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*ours, *(file for file in files if file.src_dir != config.docs_dir)])  # the rest are the theme's
