"""After a resume, the tensors that hooks and modules keep are on the device where they were."""
import pytest

from harness import STACK, Job, on_gpu
from harness.on_gpu import SHORT, assert_same, resumes_exactly


@pytest.mark.parametrize('net', ['toy.NetWithMemory', 'on_gpu.NetWithAttributes',
                                 'on_gpu.NetWithExtraState'])
def test_a_modules_tensors_come_back_where_they_were(tmp_path, gpu, net):
    resumes_exactly(Job(tmp_path, device=gpu, net=f'harness.{net}', **SHORT), 5)


@pytest.mark.parametrize('hook', [
    on_gpu.Lookahead, on_gpu.LookaheadWithStateDict,
    *[on_gpu.LookaheadInTheCheckpoint] * (STACK == 'engine')])
def test_a_hooks_tensors_come_back_where_they_were(tmp_path, gpu, hook):
    resumes_exactly(Job(tmp_path, device=gpu, drive=on_gpu.with_hook(hook), **SHORT), 5)


@pytest.mark.simulated
@pytest.mark.parametrize('other', ['gpu:1', 'cpu'])
def test_state_follows_the_model_to_another_device(tmp_path, other):
    job = Job(tmp_path, device='gpu', net='harness.on_gpu.NetWithAttributes',
              drive=on_gpu.with_hook(on_gpu.LookaheadWithStateDict), **SHORT)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    assert ('moved from Simulated' in job.launch(device=other).log) == (other == 'cpu')
    assert job.iterations == list(range(12))
    if other != 'cpu':  # whose dropout draws other numbers
        assert_same(job)


@pytest.mark.long
@pytest.mark.simulated
def test_each_rank_gets_its_own_state_back_on_its_own_device(tmp_path):
    job = Job(tmp_path, device='gpu:{rank}', ranks=2, samples=96,
              hooks=[dict(type='AutoResumeHook'), dict(type='GradChecker')],
              net='harness.on_gpu.NetWithAttributes', **SHORT)
    resumes_exactly(job, 5)
