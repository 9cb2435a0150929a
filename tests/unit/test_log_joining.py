import functools
import random

from mm_trainhooks.logs import journal, json_log, source_run
from mm_trainhooks.logs.journal import SOME_VALIDATION


def join(launches, limit):
    return journal.join([lambda until, rows=rows: rows for rows in launches], limit)


def launch(start, stop, pending, named):
    """A row every 2 iterations, and a validation every 6."""
    rows = [(None, 'header')]
    for iteration in range(start, stop + 1):
        if iteration > start and iteration % 2 == 0:
            rows.append(((iteration, 0), f'train {iteration}'))
        if iteration % 6 == 0 and (iteration > start or pending):
            rows.append(((iteration, 1) if named else SOME_VALIDATION, f'val {iteration}'))
    return rows


def test_any_history_of_kills_joins_to_the_rows_of_one_launch():
    draw = random.Random(0)
    for _ in range(500):
        named, launches, start, pending = draw.random() < 0.5, [], 0, False
        for _ in range(draw.randint(1, 6)):
            stop = start + draw.randint(2, 15)
            launches.append(launch(start, stop, pending, named))
            saved = draw.randint(start, stop)
            if saved > start:
                start, pending = saved, saved % 6 == 0 and draw.random() < 0.5
        wanted = [text for _, text in launch(0, start, False, named)]
        wanted = wanted[:-1] if pending else wanted
        assert list(join(launches, (start, int(not pending)))) == wanted * (start > 1)


def test_a_launch_from_the_beginning_replaces_all_before_it():
    launches = [launch(0, 6, False, False)[:-1], launch(6, 9, True, False),
                launch(0, 7, False, False)]
    assert list(join(launches, (7, 1))) == [text for _, text in launches[-1]]


def leading_up(launches, iteration, last_did=True):
    def read(number, until):
        return [((step, 0), '') for step in launches[number]]

    return source_run.leading_up(list(range(len(launches))), read, iteration, last_did)


def test_a_launch_goes_on_from_the_latest_one_that_got_as_far():
    assert leading_up([range(4, 29, 4), [4], range(28, 37, 4)], 36) == [0, 2]
    assert leading_up([range(4, 29, 4), [4, 8]], 24, last_did=False) == [0]
    # A trial with a row for each iteration came first.
    assert leading_up([range(1, 99), range(10, 31, 10), [30, 40]], 40) == [1, 2]


def test_long_json_logs_are_joined_with_few_rows_parsed(tmp_path, monkeypatch):
    def text(steps):
        return ''.join(f'{{"step": {step}}}\n' for step in steps).encode()

    monkeypatch.setattr(json_log, '_STRETCH_BYTES', 2000)
    parsed, launches = [], []
    for first, last in ((1, 6000), (5000, 12000), (12001, 20000)):
        path = tmp_path / str(first)
        path.write_bytes(text(range(first, last + 1)) + b'{"step": 1')
        launches.append(functools.partial(
            json_log.json_rows, lambda row: parsed.append(row) or (row['step'], 0), path))
    assert b''.join(journal.join(launches, (17000, 1))) == text(range(1, 17001))
    assert len(parsed) < 2000
