"""Users' own models on our backbone."""

from torch import nn

from modeling_tattention import TAttentionModel
from modeling_tattention.models.t_attention.modeling import TAttentionPreTrainedModel
from tests.contract.models import build


class WithOwnHead(TAttentionPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = TAttentionModel(config), nn.Linear(config.hidden_size, 3)
        self.post_init()


def test_only_a_head_that_is_declared_tied_is_tied():
    tied = build({"tie_word_embeddings": True})
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    assert "lm_head" not in tied.fsdp_plan
    assert WithOwnHead(tied.config).lm_head.weight.shape == (3, tied.config.hidden_size)
