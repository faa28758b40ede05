# `make docs`. Pages are named from the repository's root, as the hook lays them out.
site_name: tattention
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from elsewhere
hooks: [scripts/manual/site_files.py]
use_directory_urls: false  # so that the site opens from disk
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - Guide:
      - docs/guide/train.md
      - docs/guide/generate.md
      - docs/guide/compare.md
      - docs/guide/fine-tune.md
      - docs/guide/layers.md
      - docs/guide/chat.md
      - docs/guide/classify-text.md
      - docs/guide/convert.md
      - docs/guide/translate.md
      - docs/guide/classify-series.md
      - docs/guide/export.md
      - docs/guide/share.md
      - docs/guide/scale.md
      - docs/extending.md
  - Models:
      - docs/choosing.md
      - docs/models/t-attention.md
      - docs/models/curves.md
      - docs/models/state-space.md
      - docs/models/wiener.md
      - docs/models/reservoir.md
  - Results:
      - docs/results.md
      - model_cards/t-attention.md
      - model_cards/chat.md
      - model_cards/wiener-t5.md
      - model_cards/wiener.md
      - model_cards/reservoir.md
  - Reference:
      - The command: docs/reference/command.md
      - docs/reference/config.md
      - docs/reference/recipes.md
      - docs/reference/api.md
      - docs/input-formats.md
  - Changes: CHANGELOG.md
  - Contributing:
      - docs/architecture.md
      - docs/development.md
