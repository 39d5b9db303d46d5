"""The worker pool as threadpoolctl sees it. Importing this registers it."""

import threadpoolctl

from ..base.version import __version__
from ..machine import threads


class Controller(threadpoolctl.LibController):
    user_api = "cpudispatch"
    internal_api = "cpudispatch"
    # threadpoolctl finds pools by a loaded shared library, and we have none. NumPy's is there from our
    # import on, so a limit also holds when it is set before the first call has loaded LLVM.
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        return threads.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        threads.set_num_threads(min(max(num_threads, 1), threads.MAX_THREADS))

    def get_version(self) -> str:
        return __version__


threadpoolctl.register(Controller)
