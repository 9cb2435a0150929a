"""How long the commands that people poll take from start to exit, beside bare imports."""
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import _report

ROUNDS = 7


def main():
    env = {**os.environ, 'PYTHONPATH': str(Path(__file__).parents[1])}
    commands = {
        '`python -c pass`': ['-c', 'pass'],
        '`mm-trainhooks status`': ['-m', 'mm_trainhooks', 'status', '.'],
        '`mm-trainhooks --help`': ['-m', 'mm_trainhooks', '--help'],
        '`mm-trainhooks run -- true`': ['-m', 'mm_trainhooks', 'run', '--', 'true'],
        '`import torch`': ['-c', 'import torch']}
    seconds = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, 'status.json').write_text('{"state": "suspended", "iter": 7}')
        for _ in range(ROUNDS):
            for name, words in commands.items():
                began = time.perf_counter()
                subprocess.run([sys.executable, *words], cwd=folder, env=env, check=True,
                               capture_output=True)
                seconds[name].append(time.perf_counter() - began)
    _report.table(['Command', 'Start to exit'],
                  [(name, _report.summary(values)) for name, values in seconds.items()])
    _report.goal('status / import torch', at_most=0.1, value=_report.ratio(
        seconds['`mm-trainhooks status`'], seconds['`import torch`']))


if __name__ == '__main__':
    main()
