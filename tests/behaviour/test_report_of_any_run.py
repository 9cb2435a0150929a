"""Any run has a report, and what only reads needs no torch."""
import subprocess
import sys

from harness import Job
from mm_trainhooks import cli
from mm_trainhooks.cli.overview import Overview
from mm_trainhooks.cli.work_dir import read_status

WITHOUT_TORCH = '''
import sys
sys.modules.update(torch=None, numpy=None)
from mm_trainhooks.cli import COMMANDS, main
for command in COMMANDS:
    try:
        main([command, '--help'])
    except SystemExit as stop:
        assert stop.code == 0
work_dir, config = sys.argv[1:]
assert main(['report', work_dir]) == main(['status', work_dir, work_dir]) == 0
assert main(['profile', work_dir]) == 2
for command in ('profile', 'train', 'verify', 'replay'):
    assert main([command, config]) == 2
'''


def test_the_curves_come_from_the_joined_log(tmp_path, capsys, loop):
    """Its first launch has no record of validations, and its second computes metrics late."""
    job = Job(tmp_path, loop=loop)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    job.launch(hooks=[dict(type='RecommendedHooks')])
    overview = Overview(job.work_dir, read_status(job.work_dir), with_curves=True).scores
    assert overview.curves.points[-1]['last'] == 36
    assert [(iteration, round(score, 4)) for iteration, score in overview.results] == [
        (12 * number, round(each['score'], 4))
        for number, each in enumerate(job.uninterrupted().events('validation'), 1)]
    assert job.status['scores'] == overview.brief()
    assert job.uninterrupted().status['scores'] == {**overview.brief(), 'stamp': ''}
    assert cli.main(['report', str(job.work_dir)]) == 0
    assert cli.main(['report', str(job.uninterrupted().work_dir)]) == 0  # it was never timed
    assert capsys.readouterr().out.count('best score:') == 2
    page = (job.work_dir / 'report.html').read_text('utf-8')
    for title in ('Loss', 'Learning rate', overview.metric):
        assert f'aria-label="{title}"' in page
    assert page.count(' at iteration 17</title>') == page.count('<svg')


def test_a_login_node_needs_neither_torch_nor_numpy(tmp_path):
    job = Job(tmp_path, epochs=1, hooks=[dict(type='RecommendedHooks'),
                                         dict(type='RuntimeProfilerV2', active=1)])
    job.launch()
    script, config = tmp_path / 'mm-trainhooks', tmp_path / 'config.py'
    script.write_text(WITHOUT_TORCH)
    config.touch()
    done = subprocess.run([sys.executable, script, job.work_dir, config], capture_output=True,
                          text=True)
    assert done.returncode == 0, done.stderr
    assert 'Slowest operators' in done.stdout and 'starting up: the first batch' in done.stdout
    no_job, *others = done.stderr.splitlines()
    assert 'no job is running' in no_job
    assert len(others) == 4 and all('Run it in the environment that you train' in each
                                    for each in others)
