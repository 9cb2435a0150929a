"""One `mm-trainhooks run` of two ranks gets past 26 planted faults and 20 random SIGKILLs.

Its weights must equal those of a single launch, with no kill, in a new work dir that holds a copy
of `recovery.json`. The job is the tests' toy job, with workers, EMA and accumulation. The command
forks its two ranks where torchrun would start them, which spares two imports of torch a launch.
Each kill takes a random rank, up to 0.1 s after the run first reaches a random iteration.
No kill may add an incident: each step and sample in the ledger must be a planted one.
"""
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KILLS = 20
ITERATIONS = 1200
FAULTS = dict(corrupt=[7, 55, 123, 420, 700, 701], nan=[31, 244, 517, 1103], raises=[62, 470, 999],
              out_of_memory=[155, 820], metric=[300, 600, 1100], ruin=[361, 871],
              empty_cloud=[93], aborts=[205], killed=[563], spins=[744], deadly=[250],
              endless=[611])
FAILING_STEPS = ('raises', 'out_of_memory', 'empty_cloud', 'aborts', 'killed', 'spins')


def toy_job(folder):
    os.environ['OMP_NUM_THREADS'] = '1'
    sys.path.insert(0, str(Path(__file__).parents[1] / 'tests'))
    import conftest  # noqa: F401 - warms this process up for forking

    from harness.troubles import troubled

    return troubled(folder, FAULTS, save_every=10, ranks=2, samples=800, epochs=12, workers=1,
                    persistent=True, ema=True, accumulate=2, lr=0.02,
                    others=[dict(type='HangWatchdogHook', timeout=15)])


def ranks(folder):
    """The training command."""
    job = toy_job(folder)
    with open(folder / 'trace_0.jsonl', 'a+') as trace:
        launch = job.start()
        kills = json.loads((folder / 'kills.json').read_text())
        while kills and launch.survivors():
            reached = re.findall(r'"step", "iter": (\d+),', trace.read())
            if reached and int(reached[-1]) >= kills[0]:
                os.kill(random.Random(len(kills)).choice(launch.pids), signal.SIGKILL)
                (folder / 'kills.json').write_text(json.dumps(kills[1:]))
                break
            time.sleep(0.1)
    codes = launch.wait(None, seconds=900).codes
    sys.exit(1 if any(codes) else 0)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        kills = sorted(random.Random(0).sample(range(5, ITERATIONS - 60), KILLS))
        (folder / 'kills.json').write_text(json.dumps(kills))
        done = subprocess.run([sys.executable, '-m', 'mm_trainhooks', 'run', '--', sys.executable,
                               '-m', 'benchmarks.recovery_soak', name])
        if done.returncode:
            sys.exit(f'The run failed; see {shutil.copytree(folder, f"{name}-failed")}')
        job = toy_job(folder)
        from harness.troubles import assert_reproduced
        from mm_trainhooks.recovery import ledger

        left = json.loads((folder / 'kills.json').read_text())
        assert job.status['state'] == 'finished' and job.result['iter'] == ITERATIONS
        incidents = ledger.read(job.work_dir)
        steps = {each.first for each in incidents if each.kind == 'step'}
        assert steps <= {step for kind in FAILING_STEPS for step in FAULTS[kind]}, steps
        samples = {each.samples[0] for each in incidents if each.kind == 'sample'}
        assert samples == {*FAULTS['corrupt'], *FAULTS['deadly'], *FAULTS['endless']}, samples
        assert_reproduced(job, seconds=1800)
        print(f'{sum(map(len, FAULTS.values()))} faults and {KILLS - len(left)} kills took '
              f'{job.status["launches"]} launches, and {len(job.steps)} iterations for a run of '
              f'{ITERATIONS}. Incidents: {ledger.summary(incidents)}, none from a kill. The '
              'weights equal those of one launch with a copy of recovery.json.')


if __name__ == '__main__':
    ranks(Path(sys.argv[1])) if sys.argv[1:] else main()
