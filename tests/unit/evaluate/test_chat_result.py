"""A fault in the chat check decides which file `make` names."""

import pytest

from quantmill.records.accuracy import ChatResult, Sample


@pytest.mark.parametrize(
    ("ended", "problem", "fails"),
    [
        (3, None, False),
        (2, "1 of 3 answers to short questions did not end", False),
        (1, "2 of 3 answers to short questions did not end", True),
        (3, "the engine does not stop at </s>, which ends a turn", True),
    ],
)
def test_one_long_answer_does_not_pass_over_the_closer_file(ended, problem, fails):
    samples = [Sample(prompt="Hello", answer="Hi", stopped=number < ended) for number in range(3)]
    chat = ChatResult(has_template=True, stop_problem=problem, samples=samples)
    assert chat.is_broken == fails
