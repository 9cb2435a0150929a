import pytest

from mm_trainhooks.base.text import describe_error


@pytest.mark.parametrize('statement, described', [
    ('raise ValueError("bad")', 'ValueError: bad'),
    ('raise ImportError', "ImportError, after KeyError: 'first'"),
    ('raise ImportError from OSError("named")', 'ImportError, after OSError: named'),
    ('raise ImportError from None', 'ImportError')])
def test_an_error_without_a_text_is_explained_by_the_one_before(statement, described):
    with pytest.raises(Exception) as caught:
        exec(f'try: raise KeyError("first")\nexcept KeyError: {statement}')
    assert describe_error(caught.value) == described
