import pytest

from outrider.calibration import text


@pytest.fixture(scope="module", autouse=True)
def little_text():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "TOKENS", 512)
        patch.setattr(text, "FEWEST_TOKENS", 256)
        patch.setattr(text, "PASSAGE_TOKENS", 64)
        yield
