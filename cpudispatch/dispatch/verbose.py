"""What CPUDISPATCH_VERBOSE=1 prints: a line per execution, in oneDNN's format."""

import threading

from ..base.version import __version__
from ..machine.cpu import detect_cpu
from ..machine.threads import get_num_threads
from ..problem import Node
from ..problem.log_line import PREFIX, TEMPLATE, describe

# Taken by the first report and never released. Nobody waits for it, so a fork cannot deadlock on it.
_header_printed = threading.Lock()


def report(node: Node, impl_name: str, arithmetic: str, seconds: float) -> None:
    """Print one execution to standard output, after the header if this is the first."""
    text = f"{describe(node, impl_name, arithmetic)},{seconds * 1000:g}\n"
    if _header_printed.acquire(blocking=False):
        text = _header() + text
    # One write, so that the lines of two threads never mix.
    print(text, end="", flush=True)


def _header() -> str:
    lines = (
        f"info,cpudispatch v{__version__}",
        f"info,cpu,runtime:threadpool,nthr:{get_num_threads()}",
        f"info,cpu,isa:{detect_cpu().isa}",
        f"primitive,info,template:{TEMPLATE}",
    )
    return "".join(f"{PREFIX}{line}\n" for line in lines)
