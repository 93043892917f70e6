"""Store the other types that a level or a state may have, such as dates, and pandas's indexes and dtypes."""

import datetime
import decimal
import fractions
import operator
import re
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np

from expfam_jax._src.base.frames import pandas
from expfam_jax._src.frontends.storage.codec import Kind, Reader, exactly, optional, record
from expfam_jax._src.frontends.storage.values import VALUES

_MOST_DIGITS = 4000
# Other names can give an item any size, or make pandas read a file.
_NUMPY_TYPES = re.compile(r"bool|object|(u?int|float|complex)\d+|(datetime|timedelta)64\[\w+\]")
_PANDAS_TYPES = re.compile(r"boolean|str|string|(U?Int|Float)\d+|period\[[\w-]+\]")


def _from_pandas(tag: str, name: str, attributes: str, make: Callable[..., Any] | None = None) -> Kind:
    """Return the kind of a class of pandas, which `make` or else the class builds from these attributes."""
    make = make or (lambda **fields: getattr(pandas(), name)(**fields))
    return record(tag, make, attributes, accepts=optional("pandas", name))


def _text(tag: str, cls: type, parse: Callable[[str], Any]) -> Kind:
    return Kind(tag, exactly(cls), lambda value, _: {"text": str(value)}, lambda _, text: parse(text))


def _decimal(text: str) -> decimal.Decimal:
    if abs((value := decimal.Decimal(text)).adjusted()) > _MOST_DIGITS:
        raise ValueError(f"{text!r} has too many digits")
    return value


def _fraction(numerator: int, denominator: int) -> fractions.Fraction:
    return fractions.Fraction(numerator, operator.index(denominator))


def _is_named_type(value: Any) -> bool:
    if isinstance(value, np.dtype):
        return bool(_NUMPY_TYPES.fullmatch(value.name))
    from_pandas = type(value).__module__.startswith("pandas") and type(value).__name__.endswith("Dtype")
    return from_pandas and bool(_PANDAS_TYPES.fullmatch(value.name))


def _named_type(name: str) -> Any:
    if _NUMPY_TYPES.fullmatch(name):
        return np.dtype(name)
    if not _PANDAS_TYPES.fullmatch(name):
        raise ValueError(f"{name!r} is no type of a column")
    return pandas().api.types.pandas_dtype(name)


def _zone(tz: Any) -> datetime.tzinfo | None:
    if tz is not None and not isinstance(tz, datetime.tzinfo):
        raise ValueError(f"{tz!r} is no time zone")
    return tz


def _timestamp(asm8: np.datetime64, tz: Any) -> Any:
    moment = pandas().Timestamp(asm8)
    return moment if _zone(tz) is None else moment.tz_localize("UTC").tz_convert(tz)


def _period(ordinal: int, freqstr: str) -> Any:
    return pandas().Period(ordinal=ordinal, freq=freqstr)


def _zoned_type(unit: str, tz: Any) -> Any:
    return pandas().DatetimeTZDtype(unit, _zone(tz))


def _is_index(value: Any) -> bool:
    kinds = "", "Range", "Datetime", "Timedelta", "Period", "Interval", "Categorical", "Multi"
    return any(optional("pandas", f"{kind}Index")(value) for kind in kinds)


def _join_index(_: Reader, items: list, dtype: Any, name: Any) -> Any:
    if not isinstance(dtype, np.dtype | pandas().api.extensions.ExtensionDtype):
        raise ValueError(f"{dtype!r} is no type of a column")
    return pandas().Index(list.copy(items), dtype=dtype, name=name, tupleize_cols=False)


def _is_named_zone(value: Any) -> bool:
    return isinstance(value, datetime.tzinfo) and _zone_name(value) is not None


def _zone_name(zone: Any) -> str | None:
    """Return the name that zoneinfo has for a zone, or that pytz has, as under pandas 2."""
    return getattr(zone, "key", None) or getattr(zone, "zone", None)


_CLOCK = "hour minute second microsecond tzinfo fold"

PLAIN = [
    *VALUES,
    record("date", datetime.date, "year month day"),
    record("time", datetime.time, _CLOCK),
    record("datetime", datetime.datetime, f"year month day {_CLOCK}"),
    record("duration", datetime.timedelta, "days seconds microseconds"),
    Kind(
        "fixed_zone",
        exactly(datetime.timezone),
        lambda zone, _: {"offset": zone.utcoffset(None)},
        lambda _, offset: datetime.timezone(offset),
    ),
    Kind(
        "zone",
        _is_named_zone,
        lambda zone, _: {"name": _zone_name(zone)},
        lambda _, name: zoneinfo.ZoneInfo(name),
    ),
    _text("decimal", decimal.Decimal, _decimal),
    _text("uuid", uuid.UUID, uuid.UUID),
    record("fraction", _fraction, "numerator denominator", accepts=exactly(fractions.Fraction)),
    _from_pandas("timestamp", "Timestamp", "utc:asm8 zone:tz", _timestamp),
    _from_pandas("timedelta", "Timedelta", "span:asm8", lambda asm8: pandas().Timedelta(asm8)),
    _from_pandas("period", "Period", "ordinal frequency:freqstr", _period),
    _from_pandas("interval", "Interval", "left right closed"),
    Kind(
        "index",
        _is_index,
        lambda index, _: {"items": index.tolist(), "dtype": index.dtype, "name": index.name},
        _join_index,
    ),
    Kind(
        "series",
        optional("pandas", "Series"),
        lambda series, _: {"values": pandas().Index(series), "index": series.index},
        lambda _, values, index: values.to_series(index),
    ),
    record("dtype", _named_type, "name", accepts=_is_named_type),
    _from_pandas("categorical_dtype", "CategoricalDtype", "categories ordered"),
    _from_pandas("zoned_dtype", "DatetimeTZDtype", "unit tz", _zoned_type),
    _from_pandas("interval_dtype", "IntervalDtype", "subtype closed"),
]
"""The kinds that are only data."""
