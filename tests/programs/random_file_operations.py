"""Does random things to the files in the current folder. The arguments are a seed, and `stop` or `finish`."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

NAMES = ["a.pt", "b.log", "c d.csv", "é.bin", "out", "out/a.pt", "out/deep", "out/deep/e", "old", "old/a.pt"]


def write(mode):
    def operation(path, other, data):
        with open(path, mode) as file:
            file.write(data)

    return operation


def replace_atomically(path, other, data):
    Path(f"{path}.tmp").write_bytes(data)
    os.replace(f"{path}.tmp", path)


def in_a_thread(path, other, data):
    def work():
        with contextlib.suppress(OSError):
            Path(path).write_bytes(data)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def rotate(path, other, data):
    os.rename(path, f"{path}.bak")
    shutil.rmtree(f"{path}.bak")
    os.mkdir(path)


OPERATIONS = [
    *map(write, ["wb", "ab", "r+b", "xb", "w+b"]),
    *(replace_atomically, in_a_thread, rotate),
    lambda path, other, data: os.truncate(path, 3),
    lambda path, other, data: os.remove(path),
    lambda path, other, data: os.rmdir(path),
    lambda path, other, data: os.makedirs(path),
    lambda path, other, data: os.rename(path, other),
    lambda path, other, data: os.replace(path, other),
    lambda path, other, data: os.link(path, other),
    lambda path, other, data: shutil.copy2(path, other),
    lambda path, other, data: other.startswith(path) or shutil.move(path, other),
    lambda path, other, data: shutil.rmtree(path),
]


def main(seed, ending):
    dice = random.Random(seed)
    for tree in sorted(Path().glob("tree*")):
        for _ in range(dice.randrange(25)):
            path, other = (str(tree / dice.choice(NAMES)) for _ in range(2))
            with contextlib.suppress(OSError):
                dice.choice(OPERATIONS)(path, other, dice.randbytes(dice.randrange(40)))
    subprocess.run([sys.executable, "-c", "open('for_child', 'w').write('new')"], check=True)
    if ending == "stop":
        print("now", flush=True)
        time.sleep(600)


if __name__ == "__main__":
    main(*sys.argv[1:])
