"""Characters that the vocabulary lacks are copied from the source, or else reported."""

import pytest

from modeling_tattention.tasks.export.description import _describe_tokenizer, save_tokenizer
from tattention_runtime.exported.tokenizer import PlainTokenizer
from tattention_runtime.sentences import translate_lines
from tests.support.t5s import new_tokenizer


@pytest.fixture(scope="module", params=["checkpoint", "export"])
def tokenizer(request, tmp_path_factory):
    save_tokenizer(own := new_tokenizer(), folder := tmp_path_factory.mktemp("tokenizer"))
    return own if request.param == "checkpoint" else PlainTokenizer(folder, _describe_tokenizer("", own, len(own)))


@pytest.mark.parametrize(
    ("source", "written", "expected", "warns"),
    [
        ("Muñoz in Łódź", "§d§ de Mu§oz", "Łódź de Muñoz", False),
        ("a {name} 😀", "un §nom§ §", "un {nom} 😀", False),
        ("a {name} ~ 5 😀", "un § nom§ § 5 §", "un { nom} ~ 5 😀", False),
        ("a^b and c\\d and e]f", "e§f c§d a§b", "e]f c\\d a^b", False),
        ("a naive Muñoz", "un Mu§oz na§f", "un Muñoz naf", True),
        ("a cat 😀", "un chat", "un chat", True),
        ("a cat", "un chat", "un chat", False),
    ],
)
def test_they_are_copied_or_reported(tokenizer, source, written, expected, warns, caplog):
    def search(sources):
        return enumerate([[0, *tokenizer.encode(written)]] * len(sources))

    assert translate_lines(search, tokenizer, ["", source], 99, [1], whole_lines=True) == ["", expected]
    assert ("vocabulary lacks, the first on line 2" in caplog.text) == warns
