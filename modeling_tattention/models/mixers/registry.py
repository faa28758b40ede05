"""Every sequence mixer, by the name that a config gives it. The shared model test covers each one listed here."""

from .dot_product import DotProductMixer
from .interface import Mixer
from .selective_ssm import SelectiveSSMMixer
from .ssm import SSMMixer
from .t_attention import TAttentionMixer
from .wiener import WienerMixer

MIXERS: dict[str, type[Mixer]] = {
    TAttentionMixer.name: TAttentionMixer,
    DotProductMixer.name: DotProductMixer,
    WienerMixer.name: WienerMixer,
    SSMMixer.name: SSMMixer,
    SelectiveSSMMixer.name: SelectiveSSMMixer,
}
