import gc
import importlib
import inspect
import io
import multiprocessing
import os
from pathlib import Path

_TESTS = Path(__file__).parent
# Before torch is imported: jobs are forked from this process, and threads don't survive a fork.
os.environ.update(OMP_NUM_THREADS='1', MKL_NUM_THREADS='1', OPENBLAS_NUM_THREADS='1',
                  GLOO_SOCKET_IFNAME='lo', PYTORCH_NVML_BASED_CUDA_CHECK='1')
os.environ['PYTHONPATH'] = os.pathsep.join(
    filter(None, [str(_TESTS.parent), str(_TESTS), os.environ.get('PYTHONPATH')]))
# Tests run inside a real job must never requeue it.
for _name in [name for name in os.environ if name.startswith(('SLURM_', 'SUBMIT_SCRIPTS'))]:
    del os.environ[_name]

import pytest  # noqa: E402

pytest.register_assert_rewrite('harness')

import torch  # noqa: E402

from harness import STACK  # noqa: E402
from mm_trainhooks.base import bytecode  # noqa: E402

# Each job would do these things anew: import parts of torch, and read the stack's classes.
torch.optim.SGD([torch.zeros(1)], lr=1).zero_grad()
torch.save({}, io.BytesIO())
for _module in ['mmcv.runner'] if STACK == 'legacy' else ['mmengine.hooks', 'mmengine.runner',
                                                          'mmengine.optim.optimizer']:
    for _, _class in inspect.getmembers(importlib.import_module(_module), inspect.isclass):
        bytecode.stock_code(_class)
gc.freeze()  # or each job's first collection would copy all of this process's pages

_TORCH = tuple(map(int, torch.__version__.split('.')[:2]))

# tests/stacks and tests/zoo run only when named, and then fail if a stack is missing.
collect_ignore = ['stacks', 'zoo', 'legacy' if STACK == 'engine' else 'engine']


def pytest_runtest_setup(item):
    if item.get_closest_marker('cuda') and not torch.cuda.is_available():
        pytest.skip('needs a GPU')
    if item.get_closest_marker('simulated') and _TORCH < (2, 13):
        pytest.skip('the simulated GPU needs torch 2.13')


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test of a GPU gets a process of its own: once CUDA has started, no fork can use it."""
    simulated = pyfuncitem.get_closest_marker('simulated')
    if not simulated and not pyfuncitem.get_closest_marker('cuda'):
        return None

    def call():
        if simulated:
            importlib.import_module('harness.simulated_gpu')
        test = pyfuncitem.obj
        test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})

    process = multiprocessing.get_context('fork').Process(target=call)
    process.start()
    process.join()
    if process.exitcode:
        pytest.fail(f'exit {process.exitcode}; the captured stderr has the cause', pytrace=False)
    return True


@pytest.fixture(params=[pytest.param('gpu', marks=pytest.mark.simulated, id='simulated'),
                        pytest.param('cuda', marks=pytest.mark.cuda)])
def gpu(request):
    """A type of device."""
    return request.param


@pytest.fixture(params=['epoch', 'iter'])
def loop(request):
    return request.param
