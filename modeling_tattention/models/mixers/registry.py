"""Every sequence mixer, by the name that a config gives it. The shared model test covers each one listed here."""

from .layer_dot_product import DotProductMixer
from .layer_mixer import Mixer
from .layer_selective_ssm import SelectiveSSMMixer
from .layer_ssm import SSMMixer
from .layer_t_attention import TAttentionMixer
from .layer_wiener import WienerMixer

MIXERS: dict[str, type[Mixer]] = {
    TAttentionMixer.name: TAttentionMixer,
    DotProductMixer.name: DotProductMixer,
    WienerMixer.name: WienerMixer,
    SSMMixer.name: SSMMixer,
    SelectiveSSMMixer.name: SelectiveSSMMixer,
}
