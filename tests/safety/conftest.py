import pytest

import cpudispatch as cd


@pytest.fixture(autouse=True)
def _settings_are_put_back():
    threads = cd.get_num_threads()
    yield
    cd.set_num_threads(threads)
    cd.set_flush_subnormals(False)
