"""mmdet's own plotting script, unmodified, on the log of a run that was killed and stopped."""
import pytest

# The toy's metric gets the name that the script looks for. It draws, and we note what.
SCRIPT = '''
import runpy, sys
from pathlib import Path
import matplotlib.pyplot as plt
from harness import Job
from harness.curves import json_path

job = Job('job', hooks=[dict(type='AutoResumeHook', save_every=5)], stock_checkpoints=None)
for place, signal in ((9, 'SIGKILL'), (('val', 12, 1), 'SIGTERM'), (('val', 24, 1), 'SIGKILL'),
                      (30, 'SIGTERM'), (34, 'SIGKILL')):
    job.launch(at={place: signal}, expect=None)
job.launch()
log = Path('log.json')
log.write_text(json_path(job.work_dir).read_text().replace('accuracy', 'bbox_mAP'))
tool, plot = sys.argv[1], plt.plot
plt.plot = lambda xs, ys, **style: (print('drawn', list(map(int, xs))), plot(xs, ys, **style))
for key in ('loss', 'bbox_mAP'):
    sys.argv = [tool, 'plot_curve', str(log), '--keys', key, '--out', f'{key}.png']
    runpy.run_path(tool, run_name='__main__')
'''


@pytest.mark.parametrize('name', ['det3d', 'legacy'])
def test_loss_and_map_are_plotted_with_each_point_once(stack, name):
    python = stack(name)
    output = python.run('-c', SCRIPT, python.tool('mmdet', 'analysis_tools/analyze_logs.py'),
                        PYTHONPATH=f'{python.root}:{python.root / "tests"}', MPLBACKEND='agg')
    assert f'drawn {list(range(4, 37, 4))}' in output and 'drawn [1, 2, 3]' in output
    assert all((python.folder / f'{key}.png').stat().st_size for key in ('loss', 'bbox_mAP'))
