"""The lines that MKL-DNN, DNNL and oneDNN print in verbose mode, from release 0.13 on.

A timed record is `MARKER,[vN,][TIMESTAMP,][COMPONENT,]OPERATION,[ENGINE,]KIND,IMPLEMENTATION,PROPAGATION,
TENSORS,[ATTRIBUTES,]AUXILIARY,PROBLEM,MILLISECONDS`. Nothing is quoted, and a program's locale may put a
comma inside any fraction, so fields are counted from both ends. No header is needed.
"""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import islice

from ..problem.log_line import FPMATH
from . import events
from .events import (
    Creation,
    DamagedRecord,
    Diagnostic,
    Event,
    Execution,
    Header,
    Incomplete,
    Refusal,
    Subject,
)

_MARKER = re.compile(r"dnnl?_verbose,(?:v[0-9]+,)?(?:[0-9]+[.,][0-9]+,)?")

# C's %g. Its exponent is bounded here so that no sum of times can overflow.
_NUMBER = r"\d{1,15}(?:\.\d+)?(?:e[+-]0?\d\d)?"
_TIME = re.compile(rf"{_NUMBER}\s*", re.ASCII)
# The group is atomic so that a line is searched for one marker only, in linear time.
_PLAIN_LINE = re.compile(rf"(?>(.*?){_MARKER.pattern})(.*),({_NUMBER})\s*$", re.ASCII)
# A time, then whatever a terminal, Markdown, a JSON string, a spreadsheet or a remark put behind it.
_TIME_BEFORE_TRAILER = re.compile(rf",{_NUMBER}(?=[\s`|\"'<*#\\)\]]|ms\b|(?<=\d),+\s*$)", re.ASCII)
_SHAPE = re.compile(r"[\d*]+[x:][\d*]|[a-z]+\d+_?[a-z]+\d")
_ENGINE = re.compile(r"(?:cpu|gpu)(?::\d+)?(?:2(?:cpu|gpu)(?::\d+)?)?")
_SOURCE_LINE = re.compile(r"([\w.+-]{1,100})\.\w{1,3}:\d+")
_POST_OPS = re.compile(r"attr-post-ops:(\S+)|post_ops:'([^']*)'")
_LIBRARY = re.compile(r"(?:Intel(?:\(R\))? )?((?:MKL-DNN|DNNL|oneDNN|cpudispatch) v[\w.+]+)")

_COMPONENTS = ("primitive,", "graph,", "ukernel,", "common,")
_DIAGNOSTICS = ("error", "warn", "warning", "create:check")
# These announce work that a later line times, or serve oneDNN's own developers.
_UNTIMED = (":start", ":check", ":debuginfo", ":dispatch", "debuginfo")


def parse_plain_line(line: str) -> Event | None:
    """The event of a line that holds one timed record and nothing behind it, as nearly all do; or None."""
    match = _PLAIN_LINE.match(line)
    if match is None:
        return None
    prefix, head, time = match.groups()
    timed = _parse_timed(head, prefix[-3:] != "mkl")
    if timed is None:
        return None
    subject, whole_part = timed
    if whole_part and "." in time:
        return None
    return subject, float(f"{whole_part}.{time}" if whole_part else time)


def parse_line(line: str, number: int) -> list[Event] | None:
    """The events of any line, or None if it has no marker. `number` goes into reports of damage."""
    before, *records = _MARKER.split(line)
    found: list[Event] = []
    for position, record in enumerate(records, 1):
        has_attributes = not before.endswith("mkl")
        before = record
        try:
            if position < len(records):
                record = _without_next_marker(record)
            found += _parse_record(record.strip(), has_attributes)
        except DamagedRecord:
            found.append((Incomplete(number), 0.0))
    return found if records else None


def _without_next_marker(record: str) -> str:
    """Two threads may write into one line. A record that the next one touches may have been cut by it."""
    record = record.removesuffix("one").removesuffix("mkl")
    if record[-1:].isalnum():
        raise DamagedRecord
    return record


def _parse_record(text: str, has_attributes: bool) -> list[Event]:
    """The events in the text behind a marker. Releases named MKL-DNN print no attributes."""
    head, _, time = text.rpartition(",")
    if _TIME.fullmatch(time) and (timed := _parse_timed(head, has_attributes)):
        return [_with_time(*timed, time)]
    return _parse_irregular(text, has_attributes)


def _with_time(subject: Subject, whole_part: str, time: str) -> Event:
    if not whole_part:
        return subject, float(time)
    if "." in time:
        raise DamagedRecord
    return subject, float(f"{whole_part}.{time}")


def _split_operation(text: str) -> tuple[str, str, str]:
    component = "primitive"
    if text.startswith(_COMPONENTS):
        component, _, text = text.partition(",")
    operation, _, rest = text.partition(",")
    return component, operation, rest


@lru_cache(maxsize=events.REMEMBERED_CALLS)
def _parse_timed(head: str, has_attributes: bool) -> tuple[Subject, str] | None:
    """The subject of a record less its last field, and the digits before a decimal comma, if any."""
    if _MARKER.search(head):
        return None
    component, operation, rest = _split_operation(head)
    fields = rest.split(",")
    if operation == "exec:external":
        return _aside(events.EXTERNAL, fields, fewest_fields=1)
    if operation == "exec" and component == "graph":
        return _aside(events.GRAPH, fields, fewest_fields=6)
    if operation == "exec" and component == "ukernel":
        return _aside(events.MICRO_KERNEL, fields, fewest_fields=7)

    creates = operation.startswith("create") and not operation.endswith(_UNTIMED)
    if component != "primitive" or not (operation == "exec" or creates):
        return None
    parsed = _parse_call(fields, has_attributes)
    if parsed is None or not creates:
        return parsed
    call, whole_part = parsed
    if operation.startswith("create_nested"):
        return events.NESTED_CREATION, whole_part
    return Creation(call, from_cache=operation.endswith("cache_hit")), whole_part


def _is_whole_part(field: str) -> bool:
    return field.isascii() and field.isdigit() and len(field) <= 15


def _aside(aside: events.Aside, fields: list[str], fewest_fields: int) -> tuple[Subject, str] | None:
    if len(fields) < fewest_fields:
        return None
    return aside, fields[-1] if _is_whole_part(fields[-1]) else ""


def _parse_call(fields: list[str], has_attributes: bool) -> tuple[Execution, str] | None:
    engine = "cpu"  # Releases before 1.0 know no other, and do not print it.
    if _ENGINE.fullmatch(fields[0]):
        engine, *fields = fields
        engine = engine if "gpu" in engine else "cpu"
    elif has_attributes:
        return None

    expected = 7 if has_attributes else 6
    whole_part = ""
    # A number is also the problem of a 1-D tensor, which only the count of fields tells apart.
    if len(fields) >= expected and _is_whole_part(fields[-1]):
        if len(fields) > expected or _SHAPE.match(fields[-2]):
            *fields, whole_part = fields

    # Early `gemm_api` lines lack a field, and decimal commas add some. A shape shows that we are in step.
    if len(fields) != expected:
        in_step = len(fields) >= expected - 1 and (_SHAPE.match(fields[-1]) or fields[-1].isdigit())
        if not in_step:
            return None

    kind, impl_name, propagation, tensors, *options, problem = fields
    *attributes, auxiliary = re.sub(r"(?<=\d),(?=\d)", ".", ",".join(options)).split(",")
    post_ops = _parse_post_ops(" ".join(attributes))
    precision = next((word for word, mode in FPMATH.items() if mode in " ".join(attributes)), "highest")
    return Execution(
        engine,
        kind,
        impl_name,
        problem.strip(),
        propagation,
        tensors,
        post_ops,
        auxiliary,
        precision=precision,
    ), whole_part


def _parse_post_ops(attributes: str) -> tuple[str, ...]:
    match = _POST_OPS.search(attributes)
    if match is None:
        return ()
    # A plus sign before a digit belongs to an exponent.
    return tuple(filter(None, re.split(r";|\+(?!\d)", match[1] or match[2])))


def _parse_irregular(text: str, has_attributes: bool) -> list[Event]:
    """Every record that does not end in a time: the header, reasons, and lines with text behind them."""
    component, operation, rest = _split_operation(text)
    if operation == "info":
        return [(fact, 0.0) for fact in _parse_header(rest)]
    if operation in _DIAGNOSTICS:
        return [(Diagnostic(_split_source(rest)[0].replace(",", ": ", 1)), 0.0)]
    if operation == "create:dispatch" and component == "primitive":
        return [(_parse_refusal(rest), 0.0)]

    is_timed = operation in ("exec", "exec:external") or (
        component == "primitive" and operation.startswith("create") and not operation.endswith(_UNTIMED)
    )
    if not is_timed:
        # Operations that we do not know are skipped, unless an execution seems to be behind them.
        if not rest or (component == "primitive" and "exec," in text):
            raise DamagedRecord
        return []

    # The time is one of the first numbers. Trying them all would take quadratic time on a garbled line.
    for match in islice(_TIME_BEFORE_TRAILER.finditer(text), 8):
        time = match[0][1:]
        if text[match.end()] == "," and time.isdigit():
            break  # The line may have been cut at a decimal comma.
        timed = _parse_timed(text[: match.start()], has_attributes)
        if timed is not None and _ends_in_problem(timed[0]):
            return [_with_time(*timed, time)]
    raise DamagedRecord


def _ends_in_problem(subject: Subject) -> bool:
    """False where a number amid other text was taken for the time."""
    call = subject.call if isinstance(subject, Creation) else subject
    return not isinstance(call, Execution) or bool(_SHAPE.match(call.problem)) or call.problem.isdigit()


def _parse_header(text: str) -> list[Header]:
    facts = []
    if library := _LIBRARY.match(text):
        facts.append(Header("library", library[1]))
    if runtime := re.match(r"cpu,runtime:([\w+]+)(?:,nthr:(\d+))?", text):
        facts.append(Header("runtime", runtime[1]))
        if runtime[2]:
            facts.append(Header("threads", runtime[2]))
    # Release 0.x puts the ISA behind its version, 1.0 in a sentence, and the later ones under a key.
    if isa := re.search(r"(?:^cpu,isa:|^Detected ISA is |\(Git Hash [^)]{0,64}\),)([^`|\"\\]+)", text):
        facts.append(Header("isa", isa[1].strip(" ,")))
    return facts


def _split_source(text: str) -> tuple[str, str]:
    """A message, and the name of the source file that it ends with (empty if there is none)."""
    message, _, last = text.rpartition(",")
    source = _SOURCE_LINE.search(last)
    return (message, source[1]) if source else (text, "")


def _parse_refusal(text: str) -> Refusal:
    message, source = _split_source(text)
    kind, _, reason = message.partition(",")
    if not source:
        raise DamagedRecord

    fields = reason.split(",")
    if _ENGINE.fullmatch(fields[0]):
        # The long form repeats the fields of an execution. The problem is the eighth, barring decimal commas.
        for index in range(7, len(fields) - 1):
            if _SHAPE.match(fields[index]) or fields[index].isdigit():
                candidate = fields[2].removesuffix("undef").rstrip(":") or source
                reason = ",".join(fields[index + 1 :]).strip(" :")
                return Refusal(kind, candidate, reason, fields[index], propagation=fields[3])
    return Refusal(kind, source, reason.strip(" :"))
