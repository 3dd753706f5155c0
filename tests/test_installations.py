"""Installations that differ from a developer's."""

import subprocess
import sys

import threadpoolctl

from mermaid_sepda.parallel import torch_has_the_cores

READ_ONLY = """
import tempfile, numba

def refuse(*args, **keywords):  # numba tries each folder by making a file in it
    raise PermissionError

tempfile.TemporaryFile = refuse
from mermaid_sepda.geometry import spline_loop
print(type(spline_loop._read._cache).__name__)
"""


def test_the_compiled_loop_needs_no_folder_to_write_to():
    from mermaid_sepda.geometry import spline_loop

    done = subprocess.run([sys.executable, "-c", READ_ONLY], capture_output=True, text=True)
    assert done.stdout.strip() == "NullCache" != type(spline_loop._read._cache).__name__, done.stderr


def test_the_blas_of_numpy_and_scipy_is_held_to_one_thread():
    import scipy.linalg  # noqa: F401

    def threads():
        found = threadpoolctl.threadpool_info()
        return [one["num_threads"] for one in found if one["user_api"] == "blas" and "py.libs" in one["filepath"]]

    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threads()
        with torch_has_the_cores():
            assert threads() == [1] * len(before)
        assert threads() == before and (before == [2, 2] or sys.platform != "linux")
