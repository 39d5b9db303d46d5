"""OpenVINO's performance counters, as `benchmark_app` and the samples write them: text, CSV and JSON.

A row gives a layer's name, status, type, implementation and time. It has no shapes.
"""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Sequence
from typing import Any

from . import events
from .events import DamagedRecord, Event, Execution, Header, MissingField

_STATUS = r"(?:Status\.)?(EXECUTED|NOT_RUN|OPTIMIZED_OUT)"
_NUMBER = r"\d{1,15}(?:[.,]\d+)?(?:[eE][+-]?\d\d?)?"
_CLOCK = r"(\d{1,6}):(\d\d):(\d\d(?:[.,]\d+)?)"

# A line without one of these is no concern of this module.
_HINT = re.compile(
    r"EXECUTED|NOT_RUN|OPTIMIZED_OUT|(?i:layer.?name|exec.?(?:status|type))|Build \.\.|API version"
)
JSON_START = re.compile(r'"(?:detailed|avg)_performance"\s*:')

# Columns touch when a value is long, so values are found by the labels between them.
_TEXT_ROW = re.compile(rf"{_STATUS}\s*(?=layerType:)")
_LABEL = re.compile(r"(layerType|execType|realTime \(ms\)|realTime|cpuTime \(ms\)|cpuTime|cpu|proportion):")
_CSV_ROW = re.compile(rf'([;,\t])\s?"?{_STATUS}"?\s?\1')
_CSV_COLUMNS = ("layerName", "execStatus", "layerType", "execType", "realTime (ms)", "cpuTime (ms)")
_NEEDED_COLUMNS = _CSV_COLUMNS[:5]
_JSON_KEYS = ("name", "status", "node_type", "exec_type", "real_time")
_VERSION = re.compile(r"(?:Build|API version) ?\.\.+ (20\d\d\.\d+)")
# The GPU plugin names its kernels freely, and joins the precision with two underscores.
_GPU_KERNEL = re.compile(r"(?i:gpu)|^ocl|^jit:|__[a-z]+\d+$")


class Counters:
    """Reads text and CSV rows, and remembers the columns that the last CSV header named."""

    def __init__(self) -> None:
        self._columns: Sequence[str] = _CSV_COLUMNS
        self._delimiter = ""
        # A header that lacks a column. It may only be cut, so the next line with cells decides.
        self._doubted: tuple[int, str, list[str]] | None = None

    def parse_line(self, line: str, number: int) -> list[Event]:
        """The events of any line. `number` goes into reports of damage."""
        try:
            if self._doubted:
                self._refuse_a_row(line, *self._doubted)
            return self._parse(line, number) if _HINT.search(line) else []
        except DamagedRecord:
            return [(events.Incomplete(number), 0.0)]

    def _refuse_a_row(self, line: str, header_line: int, delimiter: str, columns: list[str]) -> None:
        cells = _cells(line, delimiter)
        if len(cells) == len(columns) and any(cells):
            missing = " and ".join(repr(name) for name in _NEEDED_COLUMNS if name not in columns)
            raise MissingField(
                f"the header of OpenVINO's counters on line {header_line} lacks the column {missing}"
            )
        if len(cells) > 1 and any(cells):
            self._doubted = None

    def _parse(self, line: str, number: int) -> list[Event]:
        if row := _TEXT_ROW.search(line):
            return [_parse_text_row(line[: row.start()], row[1], line[row.end() :])]
        if row := _CSV_ROW.search(line):
            return [self._parse_csv_row(_cells(line, delimiter=row[1]))]
        if header := _header(line):
            if set(_NEEDED_COLUMNS) <= set(header[1]):
                self._delimiter, self._columns = header
            else:
                self._doubted = number, *header
        elif (
            self._delimiter
            and "execStatus" in (self._columns[0], self._columns[-1])
            and self._delimiter in line
        ):
            return [self._parse_csv_row(_cells(line, self._delimiter))]
        elif version := _VERSION.search(line):
            return [(Header("library", f"OpenVINO {version[1]}"), 0.0)]
        elif re.search(rf"(?:Status\.|\s\s|;){_STATUS}\s*(?:l[a-zT]*)?$", line):
            raise DamagedRecord
        return []

    def _parse_csv_row(self, cells: list[str]) -> Event:
        statuses = [index for index, cell in enumerate(cells) if re.fullmatch(_STATUS, cell)]
        if not statuses:
            raise DamagedRecord
        # Nothing is quoted, so a name that holds the delimiter spreads over several cells.
        name, status = self._columns.index("layerName"), self._columns.index("execStatus")
        spread = statuses[-1] - status if name < status else len(cells) - len(self._columns)
        if spread > 0:
            cells[name : name + spread + 1] = [";".join(cells[name : name + spread + 1])]

        row = dict(zip(self._columns, cells, strict=False))
        # Only the start of the next cell shows that a time was not cut.
        needed = min(self._columns.index("realTime (ms)") + 2, len(self._columns))
        if spread < 0 or len(cells) < needed or not row.keys() >= set(_NEEDED_COLUMNS):
            raise DamagedRecord

        time = row["realTime (ms)"]
        # The only release that writes a clock here, 2022.1, divides it by 1000 first.
        time_ms = _clock_ms(time) * 1000 if ":" in time else _number(time)
        return _event(row["layerName"], row["execStatus"], row["layerType"], row["execType"], time_ms)


def _header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the columns, in OpenVINO's spelling, of a line that names two or more of them."""
    for delimiter in ";,\t":
        cells = _cells(line, delimiter)
        # Whatever collected the log may have put a prefix before the first name.
        columns = [
            next((name for name in _CSV_COLUMNS if _letters(cell).endswith(_letters(name))), cell)
            for cell in cells
        ]
        if len(set(columns) & set(_CSV_COLUMNS)) > 1:
            return delimiter, columns
    return None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip(" `") for cell in next(csv.reader([line.strip("\r\n")], delimiter=delimiter))]
    except csv.Error as error:
        raise DamagedRecord from error


def _parse_text_row(name: str, status: str, rest: str) -> Event:
    _, *parts = _LABEL.split(rest)
    labels = parts[::2]
    values = {label: _first_word(value) for label, value in zip(labels, parts[1::2], strict=True)}
    # Every form has a label behind the real time. A stage of a transfer has neither type nor kernel.
    if "execType" not in values or labels[-1].startswith("realTime"):
        raise DamagedRecord
    if labels[-1] == "execType" and values["layerType"] and not values["execType"]:
        raise DamagedRecord

    if "realTime (ms)" in values:
        time_ms = _number(values["realTime (ms)"])
    elif ":" in values.get("realTime", ""):
        time_ms = _clock_ms(values["realTime"])
    else:
        time_ms = _number(values.get("realTime", "")) / 1000
    name = name.rpartition("[ INFO ]")[2].strip().lstrip("`> ")
    return _event(name, status, values["layerType"], values["execType"], time_ms)


def _first_word(text: str) -> str:
    return re.split(r"[\s`|\"\\<]", text.strip(), maxsplit=1)[0]


def _number(text: str) -> float:
    if not re.fullmatch(_NUMBER, text, re.ASCII):
        raise DamagedRecord
    return float(text.replace(",", "."))


def _clock_ms(text: str) -> float:
    clock = re.fullmatch(_CLOCK, text, re.ASCII)
    if clock is None:
        raise DamagedRecord
    hours, minutes, seconds = map(_number, clock.groups())
    return ((hours * 60 + minutes) * 60 + seconds) * 1000


def _event(name: str, status: str, layer_type: str, exec_type: str, time_ms: float) -> Event:
    if not status.endswith("EXECUTED"):
        return events.NOT_RUN, 0.0
    on_device = _GPU_KERNEL.search(exec_type) or not (layer_type or exec_type)
    return Execution("gpu" if on_device else "cpu", layer_type, exec_type, layer=name), time_ms


def parse_json(text: str, line_number: int) -> tuple[list[Event], str]:
    """The rows of a JSON report, and the text behind it. `text` starts at a match of `JSON_START`.

    Rows are taken as the decoder finishes them, so a file that is cut short gives all that it holds.
    """
    found: list[Event] = []
    lacks: list[set[str]] = []

    def take_row(row: dict[str, Any]) -> None:
        missing = [key for key in _JSON_KEYS if key not in row]
        if "exec_type" in missing and "node_type" in missing and "real_time" in missing:
            return
        lacks.append(set(missing))
        try:
            name, status, layer_type, exec_type, time = (str(row[key]) for key in _JSON_KEYS)
            found.append(_event(name, status, layer_type, exec_type, _number(time)))
        except (KeyError, DamagedRecord):
            found.append((events.Incomplete(line_number), 0.0))

    rows = text.partition(":")[2]
    try:
        _, end = json.JSONDecoder(object_hook=take_row).raw_decode(rows, len(rows) - len(rows.lstrip()))
    except json.JSONDecodeError as error:
        found.append((events.Incomplete(line_number + error.lineno - 1), 0.0))
        end = error.pos
    except (RecursionError, ValueError):
        found.append((events.Incomplete(line_number), 0.0))
        end = len(rows)
    if lacks and (keys := sorted(set.intersection(*lacks))):
        names = " and ".join(map(repr, keys))
        raise MissingField(f"the layers in OpenVINO's report on line {line_number} lack the key {names}")
    return found, rows[end:]
