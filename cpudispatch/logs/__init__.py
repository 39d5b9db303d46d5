"""Read the logs of oneDNN, OpenVINO and cpudispatch itself. The format is recognised line by line.

for record in cpudispatch.logs.read("app.log"):
    print(record.kind, record.impl_name, record.time_ms)
"""

from .records import Record, Records, problems, read

__all__ = ["Record", "Records", "problems", "read"]
