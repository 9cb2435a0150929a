"""CocoMetric, NuScenesMetric and NuScenesDataset.evaluate, in the background and over a stop."""
import json

import pytest


@pytest.mark.parametrize('name, score', [('det3d', 'coco/bbox_mAP'),
                                         ('legacy', 'pts_bbox_NuScenes/mAP')])
def test_real_metrics_give_stocks_scores(stack, name, score):
    stack = stack(name)
    log = stack.run(stack.project / 'real_metrics.py')
    without, outcomes = json.loads((stack.folder / 'outcomes.json').read_text())
    first, second = (float(row[score]) for row in without['rows'])
    assert 0 < first < second and len(without['best']) == 1
    assert list(outcomes.values()) == [without] * (2 if name == 'legacy' else 1)
    assert log.count('were kept, and are scored now') == len(outcomes)
    assert 'in the trainer' not in log and 'Training waits' not in log
