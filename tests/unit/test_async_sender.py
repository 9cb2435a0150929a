import functools
import threading
import types

from mm_trainhooks.logs import async_sender


def test_calls_wait_out_a_hang_in_order_and_only_the_oldest_are_dropped(monkeypatch):
    monkeypatch.setattr(async_sender, 'MOST_WAITING', 3)
    warnings, sent, hanging, back = {}, [], threading.Event(), threading.Event()
    post = async_sender.AsyncSender(types.SimpleNamespace(warn_once=warnings.setdefault),
                                    'The tracker')
    post.send(lambda: (hanging.set(), back.wait(), 1 / 0))
    hanging.wait()
    for row in range(5):
        post.send(functools.partial(sent.append, row))
    assert not post.wait_while_it_moves(0.01)
    back.set()
    assert post.wait(60) and sent == [2, 3, 4]
    post.close()
    behind, failed = warnings.values()
    assert 'is 3 rows behind' in behind and 'ZeroDivisionError' in failed
