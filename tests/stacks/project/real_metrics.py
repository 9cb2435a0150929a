"""Trains a detector of one parameter under the real nuScenes and COCO metrics, on either stack.

`python real_metrics.py` trains once without SafeValidationHook, and once with it. That run is
stopped while its first metric runs, and launched again. It writes the logged scores to a file.
"""
import json
import logging
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path

import mmcv
import numpy as np
import torch
from nuscenes.eval.detection.evaluate import NuScenesEval

import mm_trainhooks  # noqa: F401

LEGACY = mmcv.__version__.startswith('1.')
SAMPLES, CLASSES = 4, ('car', 'pedestrian')
IDENTITY = dict(translation=[0., 0., 0.], rotation=[1., 0., 0., 0.])
CENTRES = np.random.RandomState(0).uniform(-20, 20, (SAMPLES, 6, 2))
LABELS = [0, 1] * 3


def write_data():
    """The devkit's tables, the infos of both stacks, and the same boxes as COCO's."""
    pairs = [(sample, box) for sample in range(SAMPLES) for box in range(6)]
    ends = dict(prev='', next='')
    tables = dict(
        category=[dict(token='0', name='vehicle.car'),
                  dict(token='1', name='human.pedestrian.adult')],
        attribute=[], visibility=[], log=[dict(token='log')],
        map=[dict(token='map', log_tokens=['log'], filename='map.png')],
        sensor=[dict(token='lidar', channel='LIDAR_TOP', modality='lidar')],
        calibrated_sensor=[dict(token='lidar', sensor_token='lidar')],
        ego_pose=[dict(token='pose', **IDENTITY)], scene=[dict(token='scene', name='scene-0103')],
        instance=[dict(token=str(box), category_token=str(LABELS[box])) for box in range(6)],
        sample=[dict(token=f's{n}', scene_token='scene', timestamp=n) for n in range(SAMPLES)],
        sample_data=[dict(token=f'd{n}', sample_token=f's{n}', is_key_frame=True,
                          calibrated_sensor_token='lidar', ego_pose_token='pose')
                     for n in range(SAMPLES)],
        sample_annotation=[dict(
            token=f'a{n}_{box}', sample_token=f's{n}', instance_token=str(box), attribute_tokens=[],
            translation=[*CENTRES[n, box], 1.], size=[2., 2., 2.], rotation=IDENTITY['rotation'],
            num_lidar_pts=9, num_radar_pts=0, **ends) for n, box in pairs])
    Path('v1.0-mini').mkdir()
    Path('map.png').touch()
    for name, rows in tables.items():
        Path('v1.0-mini', f'{name}.json').write_text(json.dumps(rows))
    infos = [dict(token=f's{n}', timestamp=n, ego2global=np.eye(4),
                  lidar_points=dict(lidar2ego=np.eye(4)),
                  **{f'{step}_{key}': value for step in ('lidar2ego', 'ego2global')
                     for key, value in IDENTITY.items()}) for n in range(SAMPLES)]
    Path('infos.pkl').write_bytes(pickle.dumps(
        dict(infos=infos, data_list=infos, metadata=dict(version='v1.0-mini'))))
    Path('coco.json').write_text(json.dumps(dict(
        info={}, images=[dict(id=n) for n in range(SAMPLES)],
        categories=[dict(id=label, name=name) for label, name in enumerate(CLASSES)],
        annotations=[dict(id=1 + 6 * n + box, image_id=n, category_id=LABELS[box], iscrowd=0,
                          bbox=[*(CENTRES[n, box] + 30), 8, 8], area=64) for n, box in pairs])))


class Detector(torch.nn.Module):
    """Its boxes are off by `error`, which training shrinks."""

    def __init__(self):
        super().__init__()
        self.error = torch.nn.Parameter(torch.tensor(3.))

    def detect(self, index):
        errors = self.error * torch.linspace(0, 1, 6)[:, None]
        centres = torch.tensor(CENTRES[index]).float() + errors
        boxes = torch.cat([centres, torch.tensor([[0., 2, 2, 2, 0, 0, 0]] * 6)], 1)
        return centres, boxes, torch.linspace(0.9, 0.4, 6) - index / 100, torch.tensor(LABELS)


def stop_in_the_second_epoch(runner):
    if os.environ.get('STOP') and runner.iter == 5:
        os.kill(os.getpid(), signal.SIGTERM)


def train_on_mmengine(work_dir, hooks, _):
    from mmdet3d.structures import LiDARInstance3DBoxes
    from mmengine.hooks import Hook
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(Detector, BaseModel):
        def forward(self, index, mode):
            if mode == 'loss':
                return {'loss': self.error ** 2}
            centres, boxes, scores, labels = self.detect(index[0])
            return [dict(
                sample_idx=index[0], img_id=index[0], ori_shape=(64, 64),
                pred_instances=dict(bboxes=torch.cat([centres + 30, centres + 38], 1),
                                    scores=scores, labels=labels),
                pred_instances_3d=dict(bboxes_3d=LiDARInstance3DBoxes(boxes, box_dim=9),
                                       scores_3d=scores, labels_3d=labels))]

    class Samples(list):
        metainfo = dict(classes=CLASSES, version='v1.0-mini')

    class Stop(Hook):
        def after_train_iter(self, runner, **_):
            stop_in_the_second_epoch(runner)

    def loader():
        return dict(dataset=Samples(dict(index=n) for n in range(SAMPLES)), batch_size=1,
                    sampler=dict(type='DefaultSampler', shuffle=False))

    Runner(Model(), work_dir, loader(), loader(), train_cfg=dict(by_epoch=True, max_epochs=2),
           val_cfg={}, optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.05)),
           val_evaluator=[dict(type='mmdet.CocoMetric', ann_file='coco.json'),
                          dict(type='mmdet3d.NuScenesMetric', data_root='.', ann_file='infos.pkl',
                               jsonfile_prefix=f'{work_dir}/results')],
           default_scope='mmdet3d', randomness=dict(seed=0), custom_hooks=[*hooks, Stop()],
           default_hooks=dict(checkpoint=dict(type='CheckpointHook', save_best='auto'),
                              visualization=dict(type='Det3DVisualizationHook'))).train()


def train_on_mmcv(work_dir, hooks, kind):
    from mmcv.parallel import MMDataParallel
    from mmcv.runner import EpochBasedRunner, Hook, epoch_based_runner
    from mmdet.apis import single_gpu_test
    from mmdet.core import EvalHook
    from mmdet3d.core import LiDARInstance3DBoxes
    from mmdet3d.datasets import NuScenesDataset

    class Model(Detector):
        def train_step(self, data, optimizer):
            return dict(loss=self.error ** 2, log_vars={}, num_samples=1)

        def forward(self, index, **_):
            _, boxes, scores, labels = self.detect(int(index))
            return [dict(pts_bbox=dict(boxes_3d=LiDARInstance3DBoxes(boxes, box_dim=9),
                                       scores_3d=scores, labels_3d=labels))]

    class Samples(NuScenesDataset):
        def __getitem__(self, index):
            return dict(index=index)

    class ProjectsEvalHook(EvalHook):
        def _do_evaluate(self, runner):
            if self._should_evaluate(runner):
                results = single_gpu_test(runner.model, self.dataloader)
                runner.log_buffer.output['eval_iter_num'] = len(self.dataloader)
                key_score = self.evaluate(runner, results)
                if self.save_best:
                    self._save_ckpt(runner, key_score)

    class Stop(Hook):
        def after_train_iter(self, runner):
            stop_in_the_second_epoch(runner)

    def loader():
        return torch.utils.data.DataLoader(
            Samples('infos.pkl', data_root='.', classes=CLASSES, test_mode=True))

    epoch_based_runner.time = type('Time', (), {'sleep': lambda seconds: None})
    model = MMDataParallel(Model())
    runner = EpochBasedRunner(model, optimizer=torch.optim.SGD(model.parameters(), 0.05),
                              work_dir=work_dir, logger=mmcv.get_logger('real', None, logging.INFO),
                              meta=dict(seed=0), max_epochs=2)
    runner.timestamp = time.strftime('%Y%m%d_%H%M%S')
    runner.register_training_hooks(dict(policy='fixed'), {}, {}, dict(
        interval=2, hooks=[dict(type='TextLoggerHook')]), custom_hooks_config=[*hooks, Stop()])
    runner.register_hook((EvalHook if kind == 'stock' else ProjectsEvalHook)(
        loader(), save_best='pts_bbox_NuScenes/NDS', rule='greater'), priority='LOW')
    runner.run([loader()], [('train', 1)])


def launch(work_dir, names, kind, stop=False):
    sys.stdout.flush()
    pid = os.fork()
    if pid:
        assert os.WEXITSTATUS(os.waitpid(pid, 0)[1]) == 75 * stop
        return
    code = 0
    try:
        if stop:
            os.environ['STOP'] = '1'
            NuScenesEval.main = lambda *args, **kwargs: time.sleep(100)
        (train_on_mmcv if LEGACY else train_on_mmengine)(
            work_dir, [dict(type=f'mm_trainhooks.{name}') for name in names], kind)
    except SystemExit as error:
        code = error.code
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)


def outcome(work_dir):
    log = Path(work_dir, 'run.log.json' if LEGACY else 'run/vis_data/scalars.json')
    return {'best': [path.name for path in Path(work_dir).glob('best_*')],
            'rows': [{key: str(value) for key, value in json.loads(line).items()
                      if 'time' not in key} for line in log.read_text().splitlines()
                     if 'NDS' in line]}


if __name__ == '__main__':
    __import__('mmdet3d.datasets' if LEGACY else 'mmdet3d.evaluation')  # once, for all launches
    __import__('mmdet.apis' if LEGACY else 'mmdet3d.engine')
    write_data()
    outcomes = {}
    launch('without', ['AutoResumeHook'], 'stock')
    for kind in ('stock', 'own') if LEGACY else ('stock',):
        for stop in (True, False):
            launch(kind, ['AutoResumeHook', 'SafeValidationHook'], kind, stop)
        outcomes[kind] = outcome(kind)
    Path('outcomes.json').write_text(json.dumps([outcome('without'), outcomes]))
