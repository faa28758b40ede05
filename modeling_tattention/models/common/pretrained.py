"""What all our models share."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedModel


class PortableModel(PreTrainedModel):
    """A model whose checkpoints load without this package, whichever class saved them."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Inherited from a class that came as remote code, this mark would save a subclass's own file in place of
        # ours: the user's, or one of torch's under FSDP2.
        cls._auto_class = None

    def __init__(self, config: Any) -> None:
        config.validate_architecture()  # fields set after construction, as by `from_pretrained`, are unchecked
        type(config).source_folder = Path(__file__).parent
        super().__init__(config)

    def post_init(self) -> None:
        super().post_init()
        has_tied_head = "lm_head.weight" in (self._tied_weights_keys or ()) and self.get_output_embeddings() is not None
        if has_tied_head and getattr(self.config, "tie_word_embeddings", False):
            # Loading shards a model before it ties it. FSDP2 then takes the tied matrix for two, and if its rows do not
            # divide among the ranks, one of them misses every update. So it is tied now, and sharded with the root.
            self.get_output_embeddings().weight = self.get_input_embeddings().weight
            self.fsdp_plan.pop("lm_head", None)
