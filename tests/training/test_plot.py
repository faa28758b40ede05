import warnings

import pytest
from matplotlib import font_manager, get_data_path
from matplotlib.figure import Figure

from tattention_runtime.plot import save_picture


@pytest.fixture
def figure(monkeypatch):
    """With only the fonts that come with matplotlib."""
    own = [font for font in font_manager.fontManager.ttflist if font.fname.startswith(get_data_path())]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    return Figure(figsize=(1, 1))


def test_a_letter_is_taken_from_a_font_that_has_it(figure, tmp_path, caplog):
    figure.subplots().set_xticks([0], ["aの"])  # the STIX fonts have this one kana
    with pytest.warns(UserWarning, match="missing from font"):
        figure.savefig(tmp_path / "a.png")
    save_picture(figure, tmp_path / "a.png")
    with warnings.catch_warnings(action="error"):
        figure.savefig(tmp_path / "a.png")
    assert "boxes" not in caplog.text


def test_letters_that_no_font_has_get_one_line(figure, tmp_path, caplog):
    figure.suptitle("é 茶\n한")
    with warnings.catch_warnings(action="error"):
        save_picture(figure, tmp_path / "a.png")
    (message,) = caplog.messages
    assert "shows boxes for 茶한, which no installed font has" in message
