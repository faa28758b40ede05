import pytest
import sacrebleu

from modeling_tattention import load_metric
from tattention_runtime.data.parallel.scores import translation_scores


@pytest.mark.parametrize(
    ("reference", "splitter"),
    [
        ("我们明天早上一起去公园散步。", "zh"),
        ("请先安装 Python 和 PyTorch 再运行这个程序。", "zh"),
        ("私たちは明日の朝、公園を散歩します。", "char"),
        ("พรุ่งนี้เช้าเราจะไปเดินเล่นที่สวน", "char"),
        ("우리는 내일 아침 함께 공원에서 산책을 합니다", "13a"),
        ("Nous buvons du thé, ou 茶, au parc demain matin.", "13a"),
    ],
)
def test_bleu_splits_words_as_the_references_script_needs(reference, splitter):
    assert translation_scores([reference], [reference])["bleu"] == pytest.approx(100)
    near = reference[:-3]
    scores = translation_scores([near], [reference])
    assert 50 < scores["bleu"] == sacrebleu.corpus_bleu([near], [[reference]], tokenize=splitter).score < 100
    assert f"|tok:{splitter}|" in scores["bleu_signature"]
    assert load_metric("translation").compute(predictions=[near], references=[reference]) == scores
