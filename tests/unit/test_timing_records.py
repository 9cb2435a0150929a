"""Timing files and what is made of them. timing_format_1 is a made-up run, and never changes."""
import json
import random
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

from mm_trainhooks import cli
from mm_trainhooks.timing import records, series, stragglers
from mm_trainhooks.timing.report.history import History
from mm_trainhooks.timing.report.verdict import findings
from mm_trainhooks.timing.timeline import DeviceTimeline


@pytest.fixture
def work_dir(tmp_path):
    return shutil.copytree(Path(__file__).parent / 'timing_format_1', tmp_path / 'run')


def edit(work_dir, old, new):
    for path in (work_dir / 'timing').iterdir():
        path.write_text(path.read_text().replace(old, new))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ''
        self.feed(path.read_text(encoding='utf-8'))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_format_1_is_read(work_dir):
    history = History(work_dir)
    (culprit, headline, advice), = findings(history)
    assert (culprit, headline) == ('data', '60% of each step waits for data.')
    assert advice == ('Raise `train_dataloader.num_workers` from 2 to 5. The slowest transform is '
                      'LoadImage: 400 ms a sample, 80% of the loading.')
    assert history.samples_per_second == pytest.approx(8)
    assert history.wall == dict(training=6, saving=4, starting=16, repeated=2, stopped=86)


@pytest.mark.parametrize('changes, advice', [
    ({'"cpus": 16': '"cpus": 8'}, 'from 2 to 4; 5 would keep up, but a rank has only 4 CPUs'),
    ({'"cpus": 16': '"cpus": 4'}, 'Ask for more CPUs'),
    ({'"mmengine"': '"mmcv"'}, '`data.workers_per_gpu` from 2 to 5'),
    ({'"epoch_start_wait": 0': '"epoch_start_wait": 2', 'workers": true': 'workers": false'},
     'Set `train_dataloader.persistent_workers=True`'),
    ({'"LoadImage": 0.4': '"LoadImage": 0.001'}, 'Look for rare slow samples')])
def test_advice_fits_the_job(work_dir, changes, advice):
    for old, new in changes.items():
        edit(work_dir, old, new)
    assert advice in findings(History(work_dir))[0].advice


@pytest.mark.parametrize('part, advice', [
    ('imports', 'The largest part is imports. Python reads'), ('dataset', 'annotation files'),
    ('first_batch', '`numba_cache`'), (None, 'Ask for a longer time limit')])
def test_a_slow_start_gets_the_advice_for_its_largest_part(work_dir, part, advice):
    path = records.rank_path(work_dir, 0)
    record = records.read(path)
    record['launches'][0]['wall']['starting'] = 100
    record['launches'][0]['startup'] = {part: 70} if part else {}
    path.write_text(json.dumps(record))
    history = History(work_dir)
    assert advice in findings(history)[-1].advice
    assert not part or history.wall[part] == 70 > history.wall['starting']


def test_the_page_has_its_plots_and_marks_the_stops(work_dir, tmp_path):
    assert cli.main(['report', str(work_dir), '--out', str(tmp_path / 'new/é.html')]) == 0
    page = Page(tmp_path / 'new/é.html')
    assert page.tags.count('svg') == 2 and page.tags.count('polyline') == 2
    for text in ('killed at iteration 4', 'suspended at iteration 6', 'not finite in iterations 3',
                 'aten::mm', '1 on node1', 'training lost to restarts'):
        assert text in page.text


def test_the_page_goes_through_a_link_without_replacing_it(work_dir, tmp_path):
    (tmp_path / 'link').symlink_to('target')
    assert cli.main(['report', str(work_dir), '--out', str(tmp_path / 'link')]) == 0
    assert (tmp_path / 'link').is_symlink() and 'svg' in Page(tmp_path / 'target').tags


def test_a_profile_from_before_the_last_launch_says_so(work_dir):
    path = records.profile_path(work_dir)
    path.write_text(json.dumps({**records.read(path),
                                'written': History(work_dir).launches[0]['updated']}))
    assert findings(History(work_dir))[0].advice.endswith('of the loading, in an earlier launch.')


def test_a_rank_that_is_slow_in_a_custom_train_step_is_found():
    slow = stragglers.find({0: dict(step=0.01, sync=0.04), 1: dict(step=0.05, sync=0.001)}, 100)
    assert (slow.rank, slow.phase) == (1, 'step')


def test_a_brief_delay_makes_no_straggler():
    means = {0: dict(hooks=0.016), 1: dict(hooks=0.009, sync=0.007)}
    assert stragglers.find(means, 7) is None
    assert stragglers.find(means, 100)[:2] == (0, 'hooks')


def test_a_name_that_is_not_valid_unicode_leaves_the_page_readable(work_dir):
    edit(work_dir, '"LoadImage"', json.dumps('Load\udcff\ud800Image'))
    assert cli.main(['report', str(work_dir)]) == 0
    assert 'Load??Image' in (work_dir / 'report.html').read_text('utf-8')


def test_names_stay_text(work_dir, capsys):
    name = '"><script>alert(1)</script><img src=x onerror=alert(1)>\x1b[2J'
    for old in ('"LoadImage"', '"aten::mm"', '"node1"', '"cpu"', '"suspended"'):
        edit(work_dir, old, json.dumps(name))
    assert cli.main(['report', str(work_dir)]) == 0
    page = Page(work_dir / 'report.html')
    assert not {'script', 'img', 'link'} & set(page.tags)
    assert not {'src', 'href', 'onerror'} & page.attributes
    assert page.text.count(name) >= 6 and '\x1b' not in capsys.readouterr().out


@pytest.mark.parametrize('old, new, message', [
    ('"format": 1', '"format": 2', 'upgrade the package'),
    ('"format": 1', '"format": null', 'profile.json is damaged'),
    ('{', '', 'rank0.json is damaged: it is not valid JSON')])
def test_files_that_cannot_be_used(work_dir, capsys, old, new, message):
    edit(work_dir, old, new)
    assert cli.main(['report', str(work_dir)]) == 2
    assert message in capsys.readouterr().err


def test_a_profile_alone_makes_a_report(work_dir, capsys):
    records.rank_path(work_dir, 0).unlink()
    assert cli.main(['report', str(work_dir)]) == 0
    assert 'aten::mm' in capsys.readouterr().out


def test_a_million_iterations_stay_small_and_lose_nothing():
    curve, most = series.Series(), 0
    for launch in range(100):
        for iteration in range(launch * 10**4 + 1, (launch + 1) * 10**4 + 1):
            curve.add(launch, iteration, {'loss': iteration})
        most = max(most, len(curve.points))
        stored = json.loads(records.encode({'points': curve.points}))
        curve = series.Series(stored['points'], curve.width)
    assert series.MOST_POINTS / 2 < len(curve.points) <= most <= series.MOST_POINTS + 101
    assert sum(point['sums']['loss'][1] for point in curve.points) == 10**6
    assert all(series.mean(point, 'loss') == (point['first'] + point['last']) / 2
               for point in curve.points)


def test_a_rank_that_waits_inside_forward_is_not_taken_for_the_slow_one():
    means = {0: dict(data=0.01, forward=0.31, backward=0.2),
             1: dict(data=0.21, forward=0.1, backward=0.2)}
    assert stragglers.find(means, 100)[:2] == (1, 'data')
    noise = random.Random(0)
    assert stragglers.find({rank: {phase: seconds * noise.uniform(0.95, 1.05)
                                   for phase, seconds in means[0].items()}
                            for rank in range(64)}, 100) is None


def test_device_events_are_read_only_once_they_have_passed(monkeypatch):
    """With a stand-in for torch.cuda.Event, whose device lags three steps behind the host."""
    class Event:
        made = queued = passed = 0

        def __init__(self, enable_timing):
            Event.made += 1

        def record(self, stream):
            self.at = Event.queued

        def query(self):
            return self.at <= Event.passed

        def elapsed_time(self, end):
            assert self.query() and end.query()
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, 'Event', Event)
    monkeypatch.setattr(torch.cuda, 'current_stream', lambda device: None)
    timeline, steps = DeviceTimeline(None), []
    for number in range(100):
        for phase, milliseconds in (('data', 1), ('forward', 4), ('backward', 5)):
            timeline.mark(phase)
            Event.queued += milliseconds
        timeline.end_step(keep=number > 0)
        Event.passed = Event.queued - 30
        steps += timeline.finished_steps()
    assert steps == [dict(hooks=0, data=0.001, forward=0.004, backward=0.005)] * 96
    assert Event.made < 20
