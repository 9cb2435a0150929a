"""Each Python block of the manual, merged into configs/digits.py and trained; and each link."""
import os
import re
from pathlib import Path

import pytest
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from harness import Job, manual

pytest.importorskip('sklearn')
pytest.importorskip('mmcv.transforms')

from mm_trainhooks.stacks.engine import configs, digits  # noqa: E402, F401 - imported once


@pytest.mark.parametrize('block', [pytest.param(block, id=page.name) for page in manual.PAGES
                                   for block in manual.blocks(page, 'python')])
def test_a_config_fragment_trains(tmp_path, block):
    def train(runner, _):
        os.chdir(tmp_path)
        Path('fragment.py').write_text(f"_base_ = '{manual.ROOT}/configs/digits.py'\n{block}")
        for folder in ('training/velodyne_reduced', 'kitti_gt_database'):
            Path('data/kitti', folder).mkdir(parents=True)
            Path('data/kitti', folder, '0.bin').write_bytes(b'points')
        cfg = configs.load('fragment.py', {
            'train_cfg.max_epochs': 1, 'model.width': 4, 'train_dataloader.batch_size': 4,
            'train_dataloader.dataset.indices': 80, 'val_dataloader.dataset.indices': 8,
            'train_dataloader.num_workers': 0, 'train_dataloader.persistent_workers': False})
        object.__setattr__(cfg, '_format_python_code', False)
        trained = configs.build_runner(cfg)
        trained.train()
        assert trained.iter == 20

    assert 'Epoch(train)' in Job(tmp_path, hooks=[]).launch(drive=train).log


@pytest.mark.parametrize('page', manual.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r'\]\(([^)#:]*)(?:#([^)]*))?\)', page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            assert anchor in [re.sub(r'[^\w -]', '', title).lower().replace(' ', '-')
                              for title in re.findall(r'^#+ (.*)', path.read_text(), re.M)]


def test_the_example_of_a_hook_point(tmp_path):
    example, = (block for block in manual.blocks(manual.ROOT / 'docs/debugging.md', 'text')
                if block.startswith('@HOOKS'))
    job = Job(tmp_path, epochs=1,
              hooks=[dict(type='GradChecker'), dict(type='ScaleHeadGradients')])
    job.launch(before=lambda: exec(example, dict(HOOKS=HOOKS, Hook=Hook, __name__='project')))
    plain = job.uninterrupted(hooks=[]).steps[0]
    assert job.steps[0]['loss'] == plain['loss']
    assert job.steps[0]['weights'] != plain['weights']
