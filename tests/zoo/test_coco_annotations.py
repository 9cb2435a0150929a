"""ShareAnnotationsHook on mmdet's CocoDataset, with real pycocotools."""
import json

import torch

from .launches import Training
from .models import Model

CLASSES = ['person', *(f'class {number}' for number in range(299))]


def test_many_classes_are_trained_saved_and_validated_as_without_the_hook(project, tmp_path):
    annotations = json.loads((project / 'data/coco/annotations/instances_val2017.json').read_text())
    annotations['categories'] = [dict(id=number, name=name)
                                 for number, name in enumerate(CLASSES, 1)]
    (tmp_path / 'many.json').write_text(json.dumps(annotations))
    model = Model('RetinaNet', 'mmdet', 'retinanet/retinanet_r50_fpn_1x_coco', {
        'CocoDataset.metainfo': dict(classes=CLASSES), 'ann_file': str(tmp_path / 'many.json'),
        'num_classes': len(CLASSES), 'score_thr': 0.0, 'max_epochs': 1}, validates=True)
    stock = Training(model, project, tmp_path / 'stock').launch()
    shared = Training(model, project, tmp_path / 'shared',
                      hooks=[dict(type='mm_trainhooks.ShareAnnotationsHook')]).launch()
    assert 'ShareAnnotationsHook packed CocoDataset.' in shared.log
    assert 'as they are' not in shared.log and 'coco/bbox_mAP' in shared.log
    assert shared.seen() == stock.seen()
    saved = torch.load(tmp_path / 'shared/epoch_1.pth')['meta']['dataset_meta']['classes']
    assert type(saved) is list and saved == CLASSES
