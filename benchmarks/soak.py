"""100 SIGKILLs at random moments of one run, which must end as the uninterrupted run does.

The job is the tests' toy job with workers, EMA, accumulation and validation. It saves every third
iteration, beside the stock hook, so that many kills land inside a write. One kill in five comes
during start-up or loading; the others up to 80 ms after the first step of that launch.
"""
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

KILLS = 100


def main():
    os.environ['OMP_NUM_THREADS'] = '1'
    sys.path.insert(0, str(Path(__file__).parents[1] / 'tests'))
    import conftest  # noqa: F401 - warms this process up for forking

    from harness import Job
    from harness.jobs import wait_for

    draw, in_writes, skipped = random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, epochs=120, workers=2, persistent=True, ema=True, accumulate=2,
                  hooks=[dict(type='AutoResumeHook', save_every=3)])
        for _ in range(KILLS):
            steps, launch = len(job.steps), job.start()
            if draw.random() < 0.8:
                wait_for(lambda before=steps: len(job.steps) > before, what='a relaunch to train')
            time.sleep(draw.uniform(0, 0.08))
            os.killpg(launch.pids[0], signal.SIGKILL)
            launch.wait(-signal.SIGKILL)
            in_writes += any(job.work_dir.glob('.iter_*partial'))
            skipped += 'Skipping a checkpoint' in launch.log
        job.launch()
        job.assert_same_as_uninterrupted(repeats=True)
        print(f'{KILLS} kills, {in_writes} of which left a half-written file of ours; {skipped} '
              f'launches skipped a damaged stock file. {len(job.steps)} iterations were trained '
              f'for a run of {job.result["iter"]}. Every step, score and weight equals the '
              "uninterrupted run's.")


if __name__ == '__main__':
    main()
