"""Two devices of type 'gpu', which keep real values on the CPU and enforce CUDA's placement rules.

Importing this changes torch for good, so only a forked process does: a job with `device='gpu'`, or
a test marked `simulated`, as the `gpu` fixture makes one. It needs torch 2.13.

Operations on mixed devices are refused, each device has a generator of its own, and `WAITS` counts
the calls at which CUDA would make the host wait. It says nothing about asynchrony, pinned memory,
CUPTI, NCCL or speed.
"""
import collections
import contextlib
import functools
import os
import sys
import threading
import time
import types

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from mm_trainhooks.base import devices

aten = torch.ops.aten
GENERATORS = [torch.Generator(), torch.Generator()]
WAITS = collections.Counter()  # by the file that called torch
CALLS = collections.Counter()  # of what orders streams
# The host needs their result, or its size.
_WAITING = ('aten::_local_scalar_dense', 'aten::equal', 'aten::nonzero', 'aten::masked_select',
            'aten::_unique2')
_thread = threading.local()


def _note_wait(*_):
    frame = sys._getframe(1)
    while frame.f_back and ('/torch/' in frame.f_code.co_filename or frame.f_globals is globals()):
        frame = frame.f_back
    WAITS[os.path.basename(frame.f_code.co_filename)] += 1


def _index(device=None):
    """With no index named, the thread's current device."""
    index = device if isinstance(device, int) else device and torch.device(device).index
    return getattr(_thread, 'current', 0) if index is None else index


def on_host(value):
    return value.host if isinstance(value, DeviceTensor) else value


@contextlib.contextmanager
def _drawing_from(generator):
    kept = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(kept)


def _check_placement(name, args, tensors):
    """As on CUDA, indices and zero-dimensional operands may come from the host."""
    def may_stay(tensor):
        return not isinstance(tensor, DeviceTensor) and (not tensor.dim() or (
            name in ('aten::index', 'aten::index_put_', 'aten::_index_put_impl_')
            and not tensor.is_floating_point()))

    found = {str(tensor.device) for tensor in tensors if not may_stay(tensor)}
    if name.endswith('_') and isinstance(args[0], torch.Tensor):
        found.add(str(args[0].device))
    if len(found) > 1:
        raise RuntimeError('Expected all tensors to be on the same device, but found '
                           f'{" and ".join(sorted(found))} ({name})')


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, host, device):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, strides=host.stride(), storage_offset=host.storage_offset(),
            dtype=host.dtype, device=torch.device('gpu', _index(device)))
        tensor.host = host
        return tensor

    def __repr__(self):
        return f'DeviceTensor({self.host}, {self.device})'

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = DeviceTensor(self.host.clone(), self.device).requires_grad_(self.requires_grad)
        if getattr(self, '_is_param', False):
            copy._is_param = True
        return copy

    def tolist(self):
        return self.detach().cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def record_stream(self, stream):
        CALLS['record_stream'] += 1

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), op._schema.name
        if name.startswith('c10d::'):
            return op(*tree_map(on_host, args), **kwargs)
        if op is aten.copy_.default:
            return _copy(args[1], args[0], *args[2:], **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        _check_placement(name, args, tensors)
        ours = [tensor for tensor in tensors if isinstance(tensor, cls)]
        device = kwargs.get('device') or ours[0].device
        if name in _WAITING or (name == 'aten::index' and tensors[-1].dtype == torch.bool) or (
                op is aten._to_copy.default and device.type == 'cpu'
                and not kwargs.get('non_blocking')):
            _note_wait()
        if kwargs.get('device') is not None:
            kwargs['device'] = torch.device('cpu')
        kwargs.pop('pin_memory', None)
        draws = torch.Tag.nondeterministic_seeded in op.tags and device.type != 'cpu'
        with _drawing_from(GENERATORS[_index(device)]) if draws else contextlib.nullcontext():
            result = op(*tree_map(on_host, args), **tree_map(on_host, kwargs))
        if device.type == 'cpu':
            return result
        mutated = {id(tensor.host): tensor for tensor in ours if op._schema.is_mutable}

        def wrap(value):
            if not isinstance(value, torch.Tensor):
                return value
            return mutated[id(value)] if id(value) in mutated else cls(value, device)

        return tree_map(wrap, result)


def _empty(size, dtype=None, memory_format=None, device=None, **_):
    return DeviceTensor(torch.empty(size, dtype=dtype, memory_format=memory_format), device)


def _empty_strided(size, stride, dtype=None, device=None, **_):
    return DeviceTensor(torch.empty_strided(size, stride, dtype=dtype), device)


def _copy(source, target, non_blocking=False):
    if not non_blocking and source.device.type != target.device.type:
        _note_wait()
    on_host(target).copy_(on_host(source))
    return target


class Event:
    synchronize = _note_wait

    def __init__(self, **_):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, later):
        return (later._time - self._time) * 1e3


class Stream:
    synchronize = _note_wait

    def __init__(self, *_):
        pass

    def record_event(self):
        event = Event()
        event.record()
        return event

    def wait_event(self, event):
        CALLS['wait_event'] += 1


def _manual_seed_all(seed):
    for generator in GENERATORS:
        generator.manual_seed(seed)


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device_count(self):
        return len(GENERATORS)


def _add_to_torch():
    _setup_privateuseone_for_python_backend('gpu', _Backend())
    library = torch.library.Library('aten', 'IMPL')
    library.impl('empty.memory_format', _empty, 'PrivateUse1')
    library.impl('empty_strided', _empty_strided, 'PrivateUse1')
    library.impl('_copy_from', _copy, 'PrivateUse1')
    torch.autograd.set_multithreading_enabled(False)  # it has a thread for the first device only
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    # DataParallel then hands batches on as they are.
    sys.modules[torch.nn.DataParallel.__module__]._get_available_device_type = lambda: None
    empty_like = torch.empty_like
    torch.empty_like = lambda *args, pin_memory=False, **kwargs: empty_like(*args, **kwargs)
    torch.Tensor.is_pinned = lambda self: False
    torch.Tensor.pin_memory = lambda self, *_: self.clone()
    for generator in GENERATORS:
        generator.seed()
    vars(torch.cuda).update(
        Event=Event, Stream=Stream, current_stream=Stream, synchronize=_note_wait,
        stream=lambda _: contextlib.nullcontext(),
        set_device=lambda device: setattr(_thread, 'current', _index(device)),
        manual_seed=lambda seed: GENERATORS[_index()].manual_seed(seed),
        manual_seed_all=_manual_seed_all,
        get_rng_state=lambda device=None: GENERATORS[_index(device)].get_state(),
        set_rng_state=lambda state, device=None: GENERATORS[_index(device)].set_state(state),
        memory_allocated=lambda device=None: 1,
        get_device_properties=lambda device: types.SimpleNamespace(total_memory=1 << 34),
        get_device_name=lambda device=None: 'Simulated', max_memory_allocated=lambda device=None: 1)
    return library  # its kernels last as long as it does


def add_to_mmengine(device):
    """The runner takes `device`, and `AmpOptimWrapper` scales there. It casts nothing."""
    from mmengine.optim import AmpOptimWrapper, OptimWrapper
    from mmengine.optim.optimizer import amp_optimizer_wrapper
    from mmengine.runner import runner

    runner.get_device = lambda: device
    runner.broadcast = lambda data: dist.is_initialized() and dist.broadcast(on_host(data), 0)
    amp_optimizer_wrapper.is_cuda_available = lambda: True
    amp_optimizer_wrapper.GradScaler = functools.partial(torch.amp.GradScaler, 'gpu')
    AmpOptimWrapper.optim_context = OptimWrapper.optim_context


def add_to_mmcv():
    """The fp16 hook scales on the device."""
    from mmcv.runner.hooks import optimizer

    optimizer.GradScaler = functools.partial(torch.amp.GradScaler, 'gpu')


_library = _add_to_torch()
devices.ACCELERATOR_TYPES.add('gpu')
