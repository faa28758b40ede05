"""What all our models share."""

from typing import Any

from transformers import PreTrainedModel

from .source import SavesOwnSource


class PortableModel(SavesOwnSource, PreTrainedModel):
    """A model whose checkpoints load without this package, whichever class saved them."""

    def __init__(self, config: Any) -> None:
        config.validate_architecture()  # fields set after construction, as by `from_pretrained`, are unchecked
        super().__init__(config)

    def post_init(self) -> None:
        super().post_init()
        has_tied_head = "lm_head.weight" in (self._tied_weights_keys or ()) and self.get_output_embeddings() is not None
        if has_tied_head and getattr(self.config, "tie_word_embeddings", False):
            # Loading shards a model before it ties it. FSDP2 then takes the tied matrix for two, and if its rows do not
            # divide among the ranks, one of them misses every update. So it is tied now, and sharded with the root.
            self.get_output_embeddings().weight = self.get_input_embeddings().weight
            self.fsdp_plan.pop("lm_head", None)
