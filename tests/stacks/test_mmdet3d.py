"""The stacks' own training scripts, stopped by a SIGTERM to the whole job."""
import pytest

from mm_trainhooks import cli
from mm_trainhooks.timing.report.history import History

# In place of AutoResumeHook, which the straight runs keep.
RECOMMENDED = 'custom_hooks.0.type=mm_trainhooks.RecommendedHooks'
STOCK_WARNINGS = ('"FileClient" will be deprecated', '"HardDiskBackend" is the alias')


def assert_healthy_with_a_report(work_dir, log):
    assert not [line for line in log.splitlines() if ' - WARNING - ' in line
                and not any(text in line for text in STOCK_WARNINGS)]
    assert cli.main(['report', str(work_dir)]) == 0
    assert 'aria-label="Learning rate"' in (work_dir / 'report.html').read_text('utf-8')
    assert {'imports', 'dataset', 'first_batch'} <= set(History(work_dir).wall)


def test_pointpillars_stopped_before_and_after_object_sample_is_disabled(det3d, tmp_path):
    stopped, straight = tmp_path / 'stopped', tmp_path / 'straight'
    command = ('mmdet3d', 'pointpillars.py', stopped, '--cfg-options', 'randomness.seed=None',
               RECOMMENDED)
    first = det3d.train(*command, stop_at=5)
    length = det3d.final(stopped)['meta']['mm_trainhooks']['geometry']['pass_length']
    assert length > 5
    assert 'Disable ObjectSample' in det3d.train(*command, stop_at=2 * length + 3)
    log = det3d.train(*command)
    assert 'Disable ObjectSample' not in log  # its effect comes back as a value
    assert_healthy_with_a_report(stopped, first + log)

    seed = det3d.final(stopped)['meta']['seed']
    det3d.train('mmdet3d', 'pointpillars.py', straight, '--cfg-options', f'randomness.seed={seed}')
    assert det3d.iterations(stopped) == det3d.iterations(straight) == list(range(3 * length))
    assert det3d.weights(stopped) == det3d.weights(straight)


def test_retinanet_with_a_pipeline_switch_and_stock_tools_on_its_checkpoint(det3d, tmp_path):
    stopped, straight = tmp_path / 'stopped', tmp_path / 'straight'
    for stop_at in (7, 17, None):
        det3d.train('mmdet', 'retinanet.py', stopped, stop_at=stop_at)
    det3d.train('mmdet', 'retinanet.py', straight)
    assert det3d.iterations(stopped) == list(range(36))
    assert det3d.weights(stopped) == det3d.weights(straight)
    scores = [det3d.final(folder)['message_hub']['log_scalars']['val/coco/bbox_mAP_50']['values']
              for folder in (stopped, straight)]
    assert len(scores[0]) == 3
    assert scores[0].tolist() == scores[1].tolist()

    config, checkpoint = det3d.project / 'retinanet.py', stopped / 'latest_iter.pth'
    without_us = dict(PYTHONPATH=str(det3d.project))
    log = det3d.run(det3d.tool('mmdet', 'test.py'), config, checkpoint, '--work-dir', tmp_path,
                    '--cfg-options', 'custom_hooks=None', **without_us)
    assert f'coco/bbox_mAP_50: {scores[0][-1]:.4f}' in log
    log = det3d.run('-c', 'import sys; from mmdet.apis import init_detector; '
                    'print(init_detector(*sys.argv[1:], device="cpu").dataset_meta["classes"])',
                    config, checkpoint, **without_us)
    assert "('light', 'dark')" in log
    assert 'do not match' not in log


@pytest.mark.parametrize('config', ['pointpillars_mmcv1.py', 'pointpillars_mmcv1_by_iter.py'])
def test_pointpillars_on_mmcv_1(legacy, tmp_path, config):
    stopped, straight = tmp_path / 'stopped', tmp_path / 'straight'
    log = ''.join(legacy.train('mmdet3d', config, stopped, '--no-validate', '--cfg-options',
                               RECOMMENDED, stop_at=stop_at) for stop_at in (17, None))
    assert_healthy_with_a_report(stopped, log)
    legacy.train('mmdet3d', config, straight, '--no-validate')
    assert legacy.iterations(stopped) == list(range(36))
    assert legacy.weights(stopped) == legacy.weights(straight)


def test_iteration_runner_with_cancel_under_the_test_of_its_name(legacy, tmp_path):
    command = (legacy.tool('mmdet3d'), legacy.project / 'pointpillars_mmcv1_by_iter.py',
               '--work-dir', tmp_path, '--no-validate', '--cfg-options', 'runner.max_iters=2')
    refusal = legacy.run(*command, 'runner.type=IterBasedRunnerWithCancel', expect=1)
    assert "constructor='mm_trainhooks.WithCancel'" in refusal

    log = legacy.run(*command, 'runner.constructor=mm_trainhooks.WithCancel')
    assert 'CancellationHook' in log
    assert legacy.iterations(tmp_path) == [0, 1]
    geometry = legacy.final(tmp_path)['meta']['mm_trainhooks']['geometry']
    assert geometry['pass_length'] == geometry['dataset_length']  # InfiniteGroupBatchSampler's
