"""How long the commands that people poll take from start to exit, beside bare imports."""
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mm_trainhooks.validation.summary import RunScores

from . import _report

ROUNDS, RUNS = 7, 200
MANY = f'`mm-trainhooks status`, {RUNS} runs'


def write_runs(folder):
    """Each has trained 24 epochs, and has a log of 2,400 rows of 15 losses and 24 of 100 scores."""
    rows = []
    for step in range(50, 120001, 50):
        epoch = (step - 1) // 5000 + 1
        rows.append({'lr': 1 / step, **{f'd{n}.loss': n / step for n in range(15)}, 'time': 0.5,
                     'epoch': epoch, 'iter': step, 'step': step})
        if not step % 5000:
            rows.append({**{f'pts/AP_{n}': n / step for n in range(99)}, 'pts/NDS': epoch / 50,
                         'time': 0.1, 'step': epoch})
    log = ''.join(f'{json.dumps(row)}\n' for row in rows)
    for number in range(RUNS):
        work_dir = folder / f'run {number}'
        (work_dir / 'run/vis_data').mkdir(parents=True)
        (work_dir / 'run/vis_data/scalars.json').write_text(log)
        (work_dir / 'status.json').write_text(json.dumps(dict(
            state='running', iter=120000, max_iters=150000, max_epochs=30, seconds_per_iter=0.5,
            scores=RunScores(work_dir, 150000, 30).brief())))  # as the job writes it


def main():
    env = {**os.environ, 'PYTHONPATH': str(Path(__file__).parents[1])}
    commands = {
        '`python -c pass`': ['-c', 'pass'],
        '`mm-trainhooks status`': ['-m', 'mm_trainhooks', 'status', '.'],
        MANY: ['-m', 'mm_trainhooks', 'status', 'runs'],
        '`mm-trainhooks --help`': ['-m', 'mm_trainhooks', '--help'],
        '`mm-trainhooks run -- true`': ['-m', 'mm_trainhooks', 'run', '--', 'true'],
        '`import torch`': ['-c', 'import torch']}
    seconds = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, 'status.json').write_text('{"state": "suspended", "iter": 7}')
        write_runs(Path(folder, 'runs'))
        for _ in range(ROUNDS):
            for name, words in commands.items():
                began = time.perf_counter()
                subprocess.run([sys.executable, *words], cwd=folder, env=env, check=True,
                               capture_output=True)
                seconds[name].append(time.perf_counter() - began)
    _report.table(['Command', 'Start to exit'],
                  [(name, _report.summary(values)) for name, values in seconds.items()])
    _report.goal(f'Seconds for {RUNS} runs', statistics.median(seconds[MANY]), at_most=1)
    _report.goal('status / import torch', at_most=0.1, value=_report.ratio(
        seconds['`mm-trainhooks status`'], seconds['`import torch`']))


if __name__ == '__main__':
    main()
