"""From users' files to examples. The readers import relatively and without torch, so exported models can use them."""

import logging

logger = logging.getLogger("modeling_tattention.data")  # under whatever name the package is imported
