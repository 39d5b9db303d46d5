"""OpenVINO's performance counters, as `benchmark_app` and the samples write them: text, CSV and JSON.

A row gives a layer's name, status, type, implementation and time. It has no shapes.
"""

from __future__ import annotations

import csv
import json
import re
from typing import Any

from . import events
from .events import Call, DamagedRecord, Event, Header

_STATUS = r"(?:Status\.)?(EXECUTED|NOT_RUN|OPTIMIZED_OUT)"
_NUMBER = r"\d{1,15}(?:[.,]\d+)?(?:[eE][+-]?\d\d?)?"
_CLOCK = r"(\d{1,6}):(\d\d):(\d\d(?:[.,]\d+)?)"

# A line without one of these is no concern of this module.
_HINT = re.compile(r"EXECUTED|NOT_RUN|OPTIMIZED_OUT|layerName|Build \.\.|API version")
JSON_START = re.compile(r'"(?:detailed|avg)_performance"\s*:')

# Columns touch when a value is long, so values are found by the labels between them.
_TEXT_ROW = re.compile(rf"{_STATUS}\s*(?=layerType:)")
_LABEL = re.compile(r"(layerType|execType|realTime \(ms\)|realTime|cpuTime \(ms\)|cpuTime|cpu|proportion):")
_CSV_ROW = re.compile(rf'([;,\t])\s?"?{_STATUS}"?\s?\1')
_CSV_COLUMNS = ("layerName", "execStatus", "layerType", "execType", "realTime (ms)", "cpuTime (ms)")
_VERSION = re.compile(r"(?:Build|API version) ?\.\.+ (20\d\d\.\d+)")
# The GPU plugin names its kernels freely, and joins the precision with two underscores.
_GPU_KERNEL = re.compile(r"(?i:gpu)|^ocl|^jit:|__[a-z]+\d+$")


class Counters:
    """Reads text and CSV rows, and remembers the columns that the last CSV header named."""

    def __init__(self) -> None:
        self._columns: tuple[str, ...] = _CSV_COLUMNS

    def parse_line(self, line: str, number: int) -> list[Event]:
        """The events of any line. `number` goes into reports of damage."""
        try:
            return self._parse(line) if _HINT.search(line) else []
        except DamagedRecord:
            return [(events.Incomplete(number), 0.0)]

    def _parse(self, line: str) -> list[Event]:
        if row := _TEXT_ROW.search(line):
            return [_parse_text_row(line[: row.start()], row[1], line[row.end() :])]
        if row := _CSV_ROW.search(line):
            return [self._parse_csv_row(_cells(line, delimiter=row[1]))]
        if header := re.search(r'execStatus"?([;,\t])', line):
            columns = ["layerName" if "layerName" in cell else cell for cell in _cells(line, header[1])]
            if set(_CSV_COLUMNS[:5]) <= set(columns):
                self._columns = tuple(columns)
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
        spread = statuses[-1] - self._columns.index("execStatus")
        if spread > 0:
            cells = [";".join(cells[: spread + 1]), *cells[spread + 1 :]]

        row = dict(zip(self._columns, cells, strict=False))
        # Only the start of the next cell shows that a time was not cut.
        needed = min(self._columns.index("realTime (ms)") + 2, len(self._columns))
        if spread < 0 or len(cells) < needed or not row.keys() >= set(_CSV_COLUMNS[:5]):
            raise DamagedRecord

        time = row["realTime (ms)"]
        # The only release that writes a clock here, 2022.1, divides it by 1000 first.
        time_ms = _clock_ms(time) * 1000 if ":" in time else _number(time)
        return _event(row["layerName"], row["execStatus"], row["layerType"], row["execType"], time_ms)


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
    return Call("gpu" if on_device else "cpu", layer_type, exec_type, layer=name), time_ms


def parse_json(text: str, line_number: int) -> tuple[list[Event], str]:
    """The rows of a JSON report, and the text behind it. `text` starts at a match of `JSON_START`.

    Rows are taken as the decoder finishes them, so a file that is cut short gives all that it holds.
    """
    found: list[Event] = []

    def take_row(row: dict[str, Any]) -> None:
        if "exec_type" not in row and "node_type" not in row:
            return
        try:
            name, status, layer_type, exec_type, time = (
                str(row[key]) for key in ("name", "status", "node_type", "exec_type", "real_time")
            )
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
    return found, rows[end:]
