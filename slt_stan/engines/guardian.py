"""A script that clears up after a caller that was killed outright.

Each line of its input is JSON: whether to watch or to forget, and a process id or a folder. The
input ends when the caller does.
"""

import contextlib
import json
import shutil
import sys

import psutil


def kill_tree(parent: psutil.Process) -> None:
    """Kill a process and all its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def main() -> None:
    """Read until the input ends, then kill the processes and remove the folders still watched."""
    watched: dict[int | str, psutil.Process | None] = {}
    for line in sys.stdin:
        watch, pid_or_folder = json.loads(line)
        watched.pop(pid_or_folder, None)
        if watch:
            with contextlib.suppress(psutil.NoSuchProcess):
                watched[pid_or_folder] = (
                    psutil.Process(pid_or_folder) if isinstance(pid_or_folder, int) else None
                )
    for process in filter(None, watched.values()):
        kill_tree(process)
    for folder in watched:
        if isinstance(folder, str):
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
