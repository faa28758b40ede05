"""Python in a process of its own, without most of the wait for imports.

On Linux, it is forked from a server that has imported LIBRARIES and nothing else. So this package, Numba and Hugging
Face's libraries are imported anew, and read the environment that is given. To test what gets imported, or a variable
that torch reads, use `jobs.python`.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

LIBRARIES = "torch._dynamo torch.distributed.tensor matplotlib.figure pandas pyarrow.dataset sklearn.metrics"

_context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
_context.set_forkserver_preload(LIBRARIES.split())


def forked(*arguments, cwd=None, env=None, **variables):
    """What `python ARGUMENTS` prints. `variables` are added to `env`, which by default is this process's."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with running(arguments, folder, cwd, (env or dict(os.environ)) | variables) as process:
            process.join(900)
        assert process.exitcode == 0, (folder / "stderr").read_text(encoding="utf-8", errors="replace")[-6000:]
        return (folder / "stdout").read_text(encoding="utf-8")


@contextmanager
def running(arguments, folder, cwd, env):
    """Yields the process, which writes to the files `stdout` and `stderr` in `folder`, and kills it at the end."""
    process = _context.Process(target=_run, args=([*map(str, arguments)], folder, cwd, env))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _run(arguments, folder, cwd, env):
    gc.freeze()
    gc.set_threshold(100_000)
    multiprocessing.set_start_method(None, force=True)
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.stdout.reconfigure(encoding="utf-8")
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd or ".")
    assert not {"modeling_tattention", "huggingface_hub", "numba"} & set(sys.modules), "the server has imported it"

    first = arguments[0]
    sys.argv = arguments[1:] if first in ("-c", "-m") else arguments
    if first == "-c":
        exec(arguments[1], {"__name__": "__main__"})
    elif first == "-m":
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(first, run_name="__main__")
