"""Trains again and again, killed a little later each time: python killer.py FOLDER STRIDE ARGUMENT...

Run n dies by SIGKILL just before its n-th change to its output folder. Each is forked from a process that has
trained once, which spares it the imports and the loading of kernels.
"""

import gc
import os
import signal
import sys

from tattention_cli.main import main


def die_at(number, output):
    changes = []

    def count(event, arguments):
        is_write = event == "open" and arguments[2] & os.O_WRONLY
        is_change = is_write or event in ("os.rename", "os.mkdir", "shutil.rmtree")
        if is_change and str(arguments[0]).startswith(output) and not str(arguments[0]).endswith(".py"):
            changes.append(event)
            if len(changes) == number:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)


if __name__ == "__main__":
    folder, stride, *arguments = sys.argv[1:]
    assert main([*arguments, "--output", f"{folder}/warm-up"]) == 0
    gc.freeze()  # or each run's collections would copy the whole heap
    for number in range(4, 1000, int(stride)):
        output = f"{folder}/killed-{number}"
        if os.fork() == 0:
            die_at(number, output)
            os._exit(main([*arguments, "--output", output]))
        if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
            sys.exit(status)
