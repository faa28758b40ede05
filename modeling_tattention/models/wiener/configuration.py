"""The config of the Wiener encoder-decoder."""

import math
from typing import Any, ClassVar

from ..common.configuration import checked
from ..common.mixing import check_heads
from .block import MLPS, SIMILARITIES
from .scores import WienerScoresConfig

# The fields of format 2, each with the value at which format 1 reads the model rightly.
SECOND_FORMAT = {
    "head_width": None,
    "mlp": "swiglu",
    "relative_buckets": None,
    "logit_scale": 1,
    "wiener_carrier": None,
}
CARRIER_FORM: dict[str, Any] = {"similarity": "wiener", "wiener_metric": "squared", "wiener_filter_scale": 1}
CARRIER_FORM |= {"wiener_penalty": "uniform", "wiener_normalize": False, "wiener_scale": None}


@checked
class WienerConfig(WienerScoresConfig):
    """An encoder-decoder with one vocabulary. `WienerScoresConfig` has the `wiener_` fields.

    Args:
        format_version: A release refuses a format that it does not know.
        vocab_size, hidden_size, encoder_layers, decoder_layers, num_attention_heads: The sizes.
        intermediate_size: Width of the MLP. None: 8/3 of `hidden_size`, rounded up to a multiple of 8.
        head_width: None: `hidden_size` / `num_attention_heads`.
        mlp: "swiglu", "geglu" or "relu".
        relative_buckets, relative_max_distance: T5's bias by relative position, in place of sinusoidal positions and
            the embeddings' factor √hidden_size. None buckets: sinusoidal.
        logit_scale: What the decoder's output is multiplied by before the head.
        wiener_carrier: The gains [a, c] with which q and k are added to a carrier, as in a converted T5. As c / a and
            a · c vanish, the scores become q·k. It needs the default form of the metric, without `wiener_normalize`.
        similarity: "wiener", or "dot_product" as the control, which follows `wiener_normalize` and
            `wiener_learn_scale` too.
        objective: "cross_entropy"; "wiener", the Wiener loss between the decoder's output and the target's embedding,
            with the closest embedding as the prediction; or "both", their sum. Trainer's label smoothing bypasses a
            model's own loss, so the last two refuse it.
        wiener_loss_weight: What the Wiener loss is multiplied by. Its filter follows `wiener_filter_scale`, and its
            eps is `hidden_size`.
        max_position_embeddings: The longest source, in tokens, that the command and the pipeline accept.
        initializer_range: The deviation of new matrices. None: 1 / √(3 · hidden_size).
        rms_norm_eps, attention_dropout, tie_word_embeddings: As in Llama.
        hidden_dropout: Dropout on the embeddings and on the output of each attention and MLP.
        decoder_start_token_id: None: `bos_token_id`, or else `pad_token_id`, or else 0.
    """

    model_type = "wiener"
    newest_format: ClassVar[int] = 2
    family: ClassVar[str] = "wiener"
    auto_classes: ClassVar[dict[str, str]] = {
        "AutoConfig": "WienerConfig",
        "AutoModel": "WienerModel",
        "AutoModelForSeq2SeqLM": "WienerSeq2Seq",
    }
    pipelines: ClassVar[dict[str, tuple[str, str]]] = {
        "text-translation": ("TranslationPipeline", "AutoModelForSeq2SeqLM")
    }
    lora_targets: ClassVar[list[str]] = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    attribute_map: ClassVar[dict[str, str]] = {"num_hidden_layers": "encoder_layers"}

    format_version: int = 1
    vocab_size: int = 32_000
    hidden_size: int = 256
    intermediate_size: int | None = None
    encoder_layers: int = 3
    decoder_layers: int = 3
    num_attention_heads: int = 4
    head_width: int | None = None
    mlp: str = "swiglu"
    relative_buckets: int | None = None
    relative_max_distance: int = 128
    logit_scale: float | int = 1.0
    wiener_carrier: list[float | int] | None = None
    similarity: str = "wiener"
    objective: str = "cross_entropy"
    wiener_loss_weight: float | int = 1.0
    max_position_embeddings: int = 1024

    rms_norm_eps: float = 1e-6
    initializer_range: float | int | None = None
    attention_dropout: float | int = 0.0
    hidden_dropout: float | int = 0.0
    tie_word_embeddings: bool = True
    is_encoder_decoder: bool = True
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    decoder_start_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.intermediate_size is None:
            self.intermediate_size = 8 * math.ceil(self.hidden_size / 3)
        if self.initializer_range is None and self.hidden_size > 0:
            self.initializer_range = (3 * self.hidden_size) ** -0.5
        if self.decoder_start_token_id is None:
            self.decoder_start_token_id = (self.pad_token_id or 0) if self.bos_token_id is None else self.bos_token_id
        super().__post_init__(**kwargs)

    def validate_architecture(self) -> None:
        self._require_positive("vocab_size", "hidden_size", "intermediate_size", "encoder_layers", "decoder_layers")
        self._require_positive("num_attention_heads", "max_position_embeddings", "wiener_loss_weight")
        self._require_positive("rms_norm_eps", "initializer_range")
        self._require_probability("attention_dropout", "hidden_dropout")
        self._require_choice("similarity", self.similarity, SIMILARITIES)
        self._require_choice("objective", self.objective, ("cross_entropy", "wiener", "both"))
        super().validate_architecture()
        self._validate_second_format()
        if not 0 <= (self.decoder_start_token_id or 0) < self.vocab_size:
            raise ValueError(f"decoder_start_token_id ({self.decoder_start_token_id}) must be below vocab_size")
        if not self.is_encoder_decoder:
            raise ValueError("is_encoder_decoder must be true")
        if self.objective != "cross_entropy" and not self.tie_word_embeddings:
            raise ValueError(f"objective {self.objective!r} aims at the input embeddings: it needs tie_word_embeddings")

    def _validate_second_format(self) -> None:
        self._require_positive("head_width", "logit_scale")
        self._require_choice("mlp", self.mlp, MLPS)
        if self.head_width is None:
            check_heads("hidden_size", self, rotated=False)
        if self.relative_buckets is not None and not 4 <= self.relative_buckets < 2 * self.relative_max_distance:
            raise ValueError(
                f"relative_buckets ({self.relative_buckets}) must be at least 4, and below twice "
                f"relative_max_distance ({self.relative_max_distance})"
            )
        if (gains := self.wiener_carrier) is not None:
            if len(gains) != 2 or not all(0 < gain < math.inf for gain in gains):
                raise ValueError(f"wiener_carrier must be two positive gains, not {gains}")
            for name, value in CARRIER_FORM.items():
                if getattr(self, name) != value:
                    raise ValueError(f"wiener_carrier needs {name}={value!r}, not {getattr(self, name)!r}")
        if any(getattr(self, name) != value for name, value in SECOND_FORMAT.items()):
            self.format_version = max(2, self.format_version)
