"""From users' files to examples. The readers import relatively and without torch, so exported models can use them."""
