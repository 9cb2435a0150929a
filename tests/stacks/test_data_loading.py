"""The cache and the prefetcher in mmdet3d's own training script, with its own transforms."""
import pytest

# Python reports each opened file. The threads that fill the cache are not the main one.
CONFIG = '''
_base_ = {base!r}
custom_imports = dict(imports=['mm_trainhooks', 'shims', 'watch_opens'])
custom_hooks = [
    dict(type='DataCacheOperator', data_root={root!r}, split={split!r}),
    dict(type='PrefetchHook')]
'''
WATCHER = '''
import os, sys, threading

def audit(event, arguments):
    if event == 'open' and str(arguments[0]).endswith('.bin'):
        if threading.current_thread() is threading.main_thread():
            os.write(1, f'opened {arguments[0]}\\n'.encode())  # at once, or workers mix lines

sys.addaudithook(audit)
'''


@pytest.mark.parametrize('name, base, root, flags', [
    ('det3d', 'pointpillars.py', 'data/modern', ['--cfg-options', 'train_cfg.max_epochs=1']),
    ('legacy', 'pointpillars_mmcv1.py', 'data/legacy',
     ['--no-validate', '--cfg-options', 'runner.max_epochs=1'])])
def test_point_clouds_come_from_the_cache(request, tmp_path, name, base, root, flags):
    stack = request.getfixturevalue(name)
    (tmp_path / 'watch_opens.py').write_text(WATCHER)
    config = tmp_path / 'cached.py'
    config.write_text(CONFIG.format(base=str(stack.project / base), root=root, split='training'))
    log = stack.run(stack.tool('mmdet3d'), config, '--work-dir', tmp_path / 'work', *flags,
                    PYTHONPATH=f'{stack.root}:{stack.project}:{tmp_path}')
    opened = [line for line in log.splitlines() if line.startswith('opened ')]
    # The object database is left out of the cache, to show that opened files are seen.
    assert opened and all('gt_database' in line for line in opened)
    assert (tmp_path / 'work/epoch_1.pth').exists()
