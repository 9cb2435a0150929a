"""A pod's process 1, and what `mm-trainhooks run` passes to srun and torchrun."""
import os
import signal
import threading

import pytest

from harness import toy
from harness.containers import become_process_1
from harness.jobs import wait_for
from harness.launched import Launched
from mm_trainhooks.stopping.slurm import exporting


class InPod(Launched):
    def _serve(self, *args):
        become_process_1(self.folder / 'pid')
        return super()._serve(*args)


def test_run_as_process_1_restarts_a_crash_and_suspends_when_the_pod_is_deleted(tmp_path):
    def wait_for_sigterm(runner):
        arrived = []
        ours = signal.signal(signal.SIGTERM, lambda *args: arrived.append(ours(*args)))
        toy.record('limit', seconds=os.environ['TORCH_ELASTIC_SHUTDOWN_TIMEOUT'])
        wait_for(lambda: arrived)

    def kubelet():
        wait_for(lambda: job.events('limit'))
        os.kill(int((tmp_path / 'pid').read_text()), signal.SIGTERM)

    job = InPod(tmp_path, epochs=1, validate=False, stock_checkpoints=None)
    hooks = ['AutoResumeHook(exit_code=143)']  # which PyTorchJob's ExitCode policy retries
    threading.Thread(target=kubelet, daemon=True).start()
    job.run(dict(at={2: 'raise'}), dict(at={7: wait_for_sigterm}), hooks=hooks, expect=143)
    assert (job.status['state'], job.status['iter']) == ('suspended', 7)
    assert job.events('limit')[0]['seconds'] == '600'
    job.run(hooks=hooks)
    job.assert_same_as_uninterrupted(repeats=True)


@pytest.mark.parametrize('command, amended', [
    ('srun -n 2 --export=NONE sh --export=onnx', 'srun -n 2 --export=A,B sh --export=onnx'),
    ('/bin/srun --export X=1 sh', '/bin/srun --export X=1,A,B sh'),
    ('srun --export=all,X=1 sh', 'srun --export=all,X=1 sh'),
    ('train --export=NONE', 'train --export=NONE')])
def test_only_sruns_own_export_is_amended(command, amended):
    assert exporting('AB', command.split(), {}) == (amended.split(), {})
