"""Scores translations with sacreBLEU."""

import re
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]")
# Thai, Lao, Tibetan, Burmese, Khmer, and Japanese kana.
_OTHER_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3041-\u30fa\uff66-\uff9f]")
UNSPACED_SHARE, CHINESE_SHARE = 0.2, 0.95  # of the letters; and of those in scripts without spaces


def translation_scores(translations: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """Returns BLEU and chrF from 0 to 100. BLEU's signature says how it split the text into words."""
    bleu, chrf = BLEU(force=True, tokenize=_word_splitter("".join(references))), CHRF()
    return {
        "bleu": bleu.corpus_score(translations, [references]).score,
        "chrf": chrf.corpus_score(translations, [references]).score,
        "bleu_signature": str(bleu.get_signature()),
        "chrf_signature": str(chrf.get_signature()),
        "sentences": len(references),
    }


def _word_splitter(text: str) -> str:
    """Names sacreBLEU's tokenizer: its own for Chinese, and characters for other scripts without spaces."""
    han, others = len(_HAN.findall(text)), len(_OTHER_UNSPACED.findall(text))
    if han + others <= UNSPACED_SHARE * sum(map(str.isalpha, text)):
        return "13a"
    return "zh" if han >= CHINESE_SHARE * (han + others) else "char"
