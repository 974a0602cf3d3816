"""A size or a number of tokens is read exactly, or is refused with a message."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantmill.config.sizes import parse_bytes, parse_tokens

CASES = st.sampled_from([str, str.lower, str.upper])


def test_sizes_are_read_as_people_write_them():
    sizes = {"200MB": 2 * 10**8, "24 GB": 24 * 10**9, "22.5GiB": 45 * 2**29, "4.1g": 41 * 10**8, 123456: 123456}
    assert {text: parse_bytes(text) for text in sizes} == sizes
    for text in ("24", "big", "1,5 GB", "-3GB", "3 GBit", True):
        with pytest.raises(ValueError, match="is not a size"):
            parse_bytes(text)


@given(
    hundredths=st.integers(100, 10**6),
    power=st.integers(1, 4),
    base=st.sampled_from([1000, 1024]),
    space=st.sampled_from(["", " ", "\xa0"]),
    suffix=st.sampled_from(["B", ""]),
    case=CASES,
)
def test_a_size_is_its_number_times_its_unit(hundredths, power, base, space, suffix, case):
    unit = " kMGT"[power] + "i" * (base == 1024) + suffix
    assert (
        parse_bytes(case(f"{hundredths // 100}.{hundredths % 100:02}{space}{unit}")) == hundredths * base**power // 100
    )


@given(count=st.integers(1, 999), case=CASES)
def test_a_k_of_tokens_is_1024(count, case):
    assert parse_tokens(case(f"{count}k")) == parse_tokens(f"{1024 * count:,}") == 1024 * count


@pytest.mark.parametrize(("parse", "least"), [(parse_bytes, 1000), (parse_tokens, 1)])
@given(noise=st.text("0123456789.,-+e_ kKgGiIbB²٣", max_size=7))
def test_any_text_gives_a_positive_number_or_is_quoted_in_the_refusal(parse, least, noise):
    try:
        assert parse(noise) >= least and not set(noise) & set("-+e")
    except ValueError as error:
        assert f'"{noise}" is not a' in str(error)
