"""Every use of a private attribute of torch or of multiprocessing, with its reason."""
from __future__ import annotations

from datetime import timedelta
from typing import Any, Callable, Iterator

import torch
from torch.utils.data import DataLoader


def index_sampler(loader: DataLoader) -> Any:
    """What the loader's iterator draws from: the batch sampler, or else the sampler."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def redirect_loader(loader: DataLoader, iterate: Callable[[], Iterator[Any]], stream: Any) -> None:
    """Make `iter(loader)` call `iterate`, and torch's iterator draw its indices from `stream`.

    `__iter__` is looked up on the class, so this one loader gets a subclass. Its `sampler`,
    `batch_sampler` and `dataset` stay the user's, for the hooks that edit them.
    """
    base = type(loader)
    loader.__class__ = type(base.__name__, (base,), {
        '__module__': base.__module__,
        '__iter__': lambda self: iterate() if self is loader else base.__iter__(self),
        '_index_sampler': property(lambda self: stream if self is loader else index_sampler(self)),
    })


def drop_persistent_workers(loader: DataLoader) -> None:
    """Persistent workers keep the index sampler and the dataset that they started with."""
    stop_workers(persistent_iterator(loader))
    loader._iterator = None


def persistent_iterator(loader: Any) -> Any:
    """What holds a loader's persistent workers, once they have started."""
    return getattr(loader, '_iterator', None)


def stop_workers(iterator: Any) -> None:
    """Busy workers are killed, because a polite shutdown waits up to 5 s for each."""
    if getattr(iterator, '_shutdown', True):
        return
    if not iterator._tasks_outstanding:
        iterator._shutdown_workers()
        return
    if hasattr(iterator, '_pin_memory_thread'):
        # That thread fetches tensors from live workers, so it has to go first.
        iterator._pin_memory_thread_done_event.set()
        iterator._worker_result_queue.put((None, None))
        iterator._pin_memory_thread.join(10)
    if iterator._worker_pids_set:
        # Otherwise torch's SIGCHLD handler raises on seeing them die.
        from torch.utils.data._utils import signal_handling
        signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    # A killed worker may hold a queue's or an event's lock, so torch must not touch them again.
    iterator._shutdown = True
    for queue in (*iterator._index_queues, iterator._worker_result_queue):
        queue.cancel_join_thread()
        queue.close()
    for worker in iterator._workers:
        worker.kill()
    for worker in iterator._workers:
        worker.join(1)  # or it stays as a zombie, for good where process 1 reaps nothing


def kill_instead_of_terminate(iterator: Any) -> None:
    """torch and multiprocessing end leftover workers with SIGTERM, which ours ignore."""
    for worker in getattr(iterator, '_workers', ()):
        worker._popen.terminate = worker._popen.kill


def when_gradients_are_computed(callback: Callable[[], None]) -> None:
    """Call this inside a backward pass.

    The callback is called before DDP, which queues later, begins to wait.
    """
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def custom_function_of(node: Any) -> Any:
    """The `autograd.Function` that made this node of a graph, or None if torch's own code did."""
    return getattr(node, '_forward_cls', None)


def default_store() -> Any:
    """Where the ranks met. It carries a few bytes among them before any group of ours exists."""
    return torch.distributed.distributed_c10d._get_default_store()


def default_group_timeout() -> timedelta | None:
    """Returns the timeout that was given to `init_process_group`, or its default.

    Back ends of other vendors may not tell.
    """
    group: Any = torch.distributed.group.WORLD
    try:
        if hasattr(group, '_get_backend'):  # torch 2
            group = group._get_backend(group._device_types[0])
        return group.options._timeout
    except (AttributeError, RuntimeError):
        return None


def profiler_is_running() -> bool:
    """Starting a second one raises or silently ends the first, depending on the version."""
    return torch.autograd._profiler_enabled()


def microsecond_events(profile: Any) -> list[Any]:
    """The raw events of a stopped profiler whose clock has whole microseconds, or else none.

    Its `events()` takes two calls of an operator in one microsecond for one, and drops the other.
    """
    results = getattr(getattr(profile, 'profiler', None), 'kineto_results', None)
    return [] if results is None or hasattr(results, 'trace_start_ns') else results.events()


def all_buffers(module: Any) -> dict[str, Any]:
    """The module's own dict, with those that are None or not persistent."""
    return module._buffers


def is_inside_vmap(tensor: torch.Tensor) -> bool:
    """Or any other functorch transform, whose tensors have no values to read."""
    check = getattr(getattr(torch._C, '_functorch', None), 'is_functorch_wrapped_tensor', None)
    return check is not None and check(tensor)


def own_buffers(module: Any) -> dict[str, Any]:
    """A module's persistent buffers, with those that are still None: no public call has them."""
    return {name: value for name, value in module._buffers.items()
            if name not in module._non_persistent_buffers_set}


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each one's L2 norm, left on its device. The fused kernels came with torch 1.11."""
    if tensors and hasattr(torch, '_foreach_norm'):
        return list(torch._foreach_norm(tensors))
    return [tensor.norm() for tensor in tensors]


def may_be_reducing(ddp: Any) -> bool:
    """Whether DDP still waits for gradients of the last backward pass. Old torch cannot tell."""
    try:
        ddp._check_reducer_finalized()
    except (AttributeError, RuntimeError):
        return True
    return False


def load_with_pickle_module(file: Any, module: Any, zipped: bool) -> Any:
    """Loads on torch 1.13, whose `load` takes a `pickle_module` and then uses plain pickle."""
    serialization: Any = torch.serialization
    if not zipped:
        return serialization._legacy_load(file, 'cpu', module, encoding='utf-8')
    with serialization._open_zipfile_reader(file) as archive:
        return serialization._load(archive, 'cpu', module, encoding='utf-8')


# Gives None unless torch.compile is watching this thread. Where torch cannot tell, it never does.
# A builtin either way, so that the compiler has no frame to take an interest in.
compiler_callback: Callable[[], Any] = getattr(
    getattr(getattr(torch._C, '_dynamo', None), 'eval_frame', None), 'get_eval_frame_callback',
    bool)


# What torch itself keeps in every module. Compiling adds names that begin with `_dynamo`.
MODULE_FIELDS = frozenset({*vars(torch.nn.Module()), '_compiled_call_impl'})


def module_tensors(module: Any, with_weights: bool) -> dict[str, Any]:
    """Returns the buffers that `state_dict` leaves out. `with_weights` adds all other tensors."""
    if with_weights:
        return {**module._parameters, **module._buffers}
    return {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def put_module_tensor(module: Any, name: str, value: Any) -> None:
    if name in module._parameters:
        module._parameters[name] = value
    elif name in module._buffers:
        module._buffers[name] = value
    else:
        module.register_buffer(name, value, persistent=False)


def module_parts(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns its children and its own parameters. The public calls take ten times as long."""
    return module._modules, module._parameters


def callbacks_of(module: Any) -> list[Any]:
    """The forward and backward hooks on a module, and those on its own parameters."""
    tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks,
              *(getattr(each, '_backward_hooks', None) for each in module._parameters.values()))
    return [callback for table in tables if table for callback in table.values()]


def storage_address(tensor: torch.Tensor) -> int:
    """The same for all views of one tensor. 0 if it has no memory of the usual kind."""
    if tensor.layout != torch.strided or not tensor.numel():
        return 0
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write in place, except those through `.data`."""
    return tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()
