"""Checks on text columns that would otherwise be misread as categories, keys or times."""

import re
from collections import Counter
from collections.abc import Hashable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SAMPLE_SIZE = 1000
# Unicode's whitespace, the zero-width space and the byte-order mark.
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\ufeff"

_DIGITS = r"[-+\u2212]?[.,]?\d[\d.,'\u2019\s]*(?:[eE][-+]?\d+)?"
_CURRENCY = (
    r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺₪]|Rs\.?|kr\.?|zł|USD|EUR|GBP|JPY|CHF|CNY|RMB|INR|CAD|AUD|NZD|SEK|"
    r"NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|KRW|RUB|TRY|SGD|HKD)"
)
_UNIT = (
    r"(?:[%‰]|°\s?[CF]?|[kmcµμun]?(?:g|m|[lL]|s|M|W|Wh|V|Hz|Pa)(?:[23²³]|/\w+)?|[kKMGT]i?B|[kK]|bn|"
    r"mn|h|hrs?|min|sec|yrs?|lbs?|oz|ft|in|mi|mph|ha|kcal|pp[mb]?|bps?)"
)
_QUANTITY = re.compile(
    rf"[(<>~≤≥≈]?\s*[-+\u2212]?(?:{_CURRENCY}\s*)?{_DIGITS}\s*{_UNIT}?\s*{_CURRENCY}?\)?"
)
_NUMBER_AND_WORD = re.compile(rf"{_DIGITS}\s([^\W\d][^\d]*)")
_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_DATE_OR_TIME = re.compile(
    rf"(?:[a-z]{{3,9}},?\s)?(?:\d{{1,4}}(?:[-/.]\d{{1,4}}){{2}}"
    rf"|(?:{_DAY}[-/\s]?{_MONTH_NAME}|{_MONTH_NAME}\s?{_DAY})(?:[-/,\s]*\d{{2,4}})?"
    rf"|\d{{4}}[-/\s]{_MONTH_NAME}[-/\s]{_DAY})(?:[,\sT]+\d.*)?"
    r"|\d{1,2}(?::\d\d){1,2}(?:\.\d+)?\s?(?:[ap]m)?",
    re.IGNORECASE,
)

# Without a separator, only the year range 1500-2299 distinguishes 20200131 from 31012020.
_TIME_OF_DAY = r"\d\d(?::?\d\d){0,2}(?:[.,]\d+)?"
_YEAR_FIRST = (
    r"^(?:\d{4}[-/._ ]|(?:1[5-9]|2[0-2])\d\d)"
    r"(?:[QHSqhs][1-4]|[Ww][0-5]\d(?:-?[1-7])?"
    rf"|[Mm]?(?:0[1-9]|1[0-2])(?:[-/._]?(?:0[1-9]|[12]\d|3[01])(?:[T _]?{_TIME_OF_DAY})?)?)?$"
)
_UTC_OFFSET = r"(:\d\d(?:[.,]\d+)?) ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$"


def is_text(dtype: pa.DataType) -> bool:
    return pa.types.is_string(dtype) or pa.types.is_large_string(dtype)


def find_blank_labels(labels: pa.Array) -> np.ndarray:
    """Return a mask of the `labels` that are empty or only whitespace."""
    return pc.equal(pc.utf8_trim(labels, _WHITESPACE), "").to_numpy(zero_copy_only=False)


def check_distinct(name: Hashable, labels: pa.Array) -> None:
    """Raise if two distinct `labels` differ only by surrounding whitespace or Unicode form."""
    is_ascii = pc.all(pc.string_is_ascii(labels)).as_py()
    normalized = pc.utf8_trim(
        labels if is_ascii else pc.utf8_normalize(labels, "NFKD"), _WHITESPACE
    )
    if pair := _find_collision(labels, normalized):
        raise ValueError(
            f"Column {name!r} has the values {pair[0]!a} and {pair[1]!a}, which differ only by "
            "surrounding whitespace or Unicode form. If they are one value, clean the column with "
            ".str.strip().str.normalize('NFKC'); otherwise rename one."
        )


def describe_case_variants(name: Hashable, labels: pa.Array) -> str | None:
    """Return a warning if two distinct `labels` differ only by letter case, else None."""
    if labels.equals(pc.utf8_upper(labels)):
        return None
    pair = _find_collision(labels, pc.utf8_lower(labels))
    return pair and (
        f"Column {name!r} has values that differ only by letter case, such as {pair[0]!r} and "
        f"{pair[1]!r}. They stay distinct; use .str.lower() if they are one value."
    )


def _find_collision(labels: pa.Array, normalized: pa.Array) -> tuple[str, str] | None:
    """Return two `labels` that have the same `normalized` value, or None."""
    if normalized.equals(labels):
        return None
    codes = normalized.dictionary_encode().indices.to_numpy()
    if (counts := np.bincount(codes)).max() == 1:
        return None
    first, second = labels.take(np.flatnonzero(codes == counts.argmax())[:2]).to_pylist()
    return first, second


def is_mostly_numeric_or_temporal(values: pa.ChunkedArray) -> bool:
    """Whether half or more of the cells, or of the distinct values, are numbers or dates."""
    values = values.drop_null()
    sample = values.take(np.arange(0, len(values), len(values) // _SAMPLE_SIZE + 1))
    counts = Counter(filter(None, (text.strip(_WHITESPACE) for text in sample.to_pylist())))
    # A word is a unit if several numbers share it, as in "3 rooms", and not as in "1 Low".
    words = {text: match[1] for text in counts if (match := _NUMBER_AND_WORD.fullmatch(text))}
    word_counts = Counter(word.removesuffix("s") for word in words.values())
    matches = [
        text
        for text in counts
        if _QUANTITY.fullmatch(text)
        or _DATE_OR_TIME.fullmatch(text)
        or (text in words and word_counts[words[text].removesuffix("s")] > 1)
    ]
    cell_count = sum(counts[text] for text in matches)
    return bool(matches) and (2 * len(matches) >= len(counts) or 2 * cell_count >= counts.total())


def quote_invalid_cell(values: pa.ChunkedArray) -> str:
    """Return an error clause quoting a non-numeric cell, or else the first non-blank cell."""
    cells = values.unique().drop_null()
    cells = cells.filter(~find_blank_labels(cells))
    is_number = pc.match_substring_regex(cells, r"^\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$")
    invalid = cells.filter(pc.invert(is_number))
    # "n/a" is more likely the cause than "1,5" is, where both occur.
    for candidates in (invalid.filter(pc.match_substring_regex(invalid, r"^\D*$")), invalid):
        if len(candidates):
            return f"{candidates[0].as_py()[:80]!r} is not a number"
    return f"one cell is {cells[0].as_py()[:80]!r}" if len(cells) else "every cell is blank"


def check_time_text(name: Hashable, labels: pa.Array) -> None:
    """Raise unless the lexicographic order of the distinct `labels` is chronological."""
    times = pc.replace_substring_regex(labels, _UTC_OFFSET, r"\1")
    formats = pc.replace_substring_regex(times, r"\d", "0").unique().to_pylist()
    offsets = pc.replace_substring_regex(labels, r"^.*:\d\d(?:[.,]\d+)?( ?[-+ZU].*)$|^.*$", r"\1")
    if len(formats) <= 1 and len(offsets.unique()) <= 1:
        is_time = pc.match_substring_regex(times, _YEAR_FIRST)
        if is_time.false_count == 0 or _is_period_index(labels, formats[0]):
            return
    examples = ", ".join(map(repr, labels[:2].to_pylist()))
    raise ValueError(
        f"Column {name!r} holds text, such as {examples}, that may not sort in the order of time. "
        "Convert it to dates, numbers or ordered categories."
    )


def _is_period_index(labels: pa.Array, digit_format: str) -> bool:
    """Whether `labels` are zero-padded period numbers: too short for a date, or consecutive."""
    if set(digit_format) != {"0"} or len(digit_format) > 18:
        return False
    return len(digit_format) < 4 or np.ptp(labels.cast(pa.int64()).to_numpy()) == len(labels) - 1
