import pytest
import torch

from harness import Job, toy
from mm_trainhooks.checkpoints import reading


def saver(**arguments):
    return [dict(type='CheckpointSaver', **arguments), dict(type='AutoResumeHook')]


def saved_at(job):
    return {path.name: reading.read_meta(path)['iter']
            for path in (job.work_dir / 'model').iterdir()}


@pytest.mark.parametrize('rule, pick', [('Greater', max), ('less', min)])
def test_last_best_and_numbered_files_across_stops(tmp_path, loop, rule, pick):
    job = Job(tmp_path, loop=loop, hooks=saver(save_freq=2, metric='Accuracy', rule=rule))
    job.launch(at={17: 'SIGTERM'}, expect=75)
    assert saved_at(job) == {'model_last.pth': 12, 'model_best.pth': 12}
    model = job.work_dir / 'model'
    assert (model / 'model_last.pth').samefile(model / 'model_best.pth')  # one serialisation
    job.launch(at={('val', 24, 1): 'SIGTERM'}, expect=75)
    job.launch()
    best = pick(job.events('validation'), key=lambda event: event['score'])['iter']
    assert saved_at(job) == {'model_last.pth': 36, 'model_best.pth': best,
                             'epoch_2.pth' if loop == 'epoch' else 'iter_24.pth': 24}


def test_the_saver_alone_and_resuming_from_its_file(tmp_path):
    job = Job(tmp_path, hooks=[dict(type='CheckpointSaver')], stock_checkpoints=None)
    job.launch(at={15: 'SIGKILL'}, expect=-9)
    job.launch(resume=job.work_dir / 'model/model_last.pth', at={30: 'SIGKILL'}, expect=-9)
    job.launch(resume=job.work_dir / 'model/model_last.pth')
    assert job.iterations == [*range(15), *range(12, 30), *range(24, 36)]
    assert set(saved_at(job)) == {'model_last.pth', 'model_best.pth'}


def test_an_unknown_metric_is_an_error_after_the_epoch_is_saved(tmp_path):
    job = Job(tmp_path, hooks=saver(metric='mAP'))
    assert "metric='mAP' names 0 of the validation results" in job.launch(expect=1).log
    assert saved_at(job) == {'model_last.pth': 12}


@pytest.fixture
def weights():
    with torch.random.fork_rng([]):
        torch.manual_seed(7)
        return {f'net.{key}': value for key, value in toy.Net().state_dict().items()}


def loading(tmp_path, content, expect=0, load_from=None, **arguments):
    def drive(runner, train):
        runner.hooks[-1].before_train_iter = lambda runner, **_: toy.record('loaded', weights={
            name.split('net.')[1]: toy.digest([value])
            for name, value in runner.model.named_parameters()})
        train()

    (tmp_path / 'weights').mkdir(exist_ok=True)
    torch.save(content, tmp_path / 'weights/pretrained.pth')
    job = Job(tmp_path, epochs=1, validate=False,
              load_from=str(load_from or tmp_path / 'weights/pretrained.pth'),
              hooks=[dict(type='CheckpointLoader', **arguments)])
    log = job.launch(drive=drive, expect=expect).log
    return log, job.events('loaded')[0]['weights'] if not expect else None


def same(loaded, weights):
    return {name for name, value in loaded.items() if value == toy.digest([weights[f'net.{name}']])}


@pytest.mark.parametrize('key, prefix', [('state_dict', ''), ('model', 'module.'), (None, '')])
def test_layouts_of_the_file(tmp_path, weights, key, prefix):
    named = {prefix + name: value for name, value in weights.items()}
    _, loaded = loading(tmp_path, {key: named} if key else named, strict=True,
                        load_from=tmp_path / 'weights' if key == 'model' else None)
    assert same(loaded, weights) == set(loaded)


@pytest.mark.parametrize('keywords, replacement', [('encoder.', 'net.backbone.'),
                                                   ('module.encoder.', 'module.net.backbone.')])
def test_renaming_and_the_report(tmp_path, weights, keywords, replacement):
    renamed = {name.replace('net.backbone.', 'encoder.'): value for name, value in weights.items()}
    renamed.update({'net.head.weight': torch.zeros(5, 16), 'neck.weight': torch.zeros(1)})
    del renamed['net.head.bias']
    log, loaded = loading(tmp_path, renamed, keywords=keywords, replacement=replacement)
    assert same(loaded, weights) == {name for name in loaded if name.startswith('backbone.')}
    assert ('1 missing from the file: net.head.bias; 1 unexpected in the file: neck.weight; '
            '1 of another shape: net.head.weight (saved (5, 16), model (3, 16))') in log


def test_errors(tmp_path, weights):
    assert 'strict=True' in loading(tmp_path, {**weights, 'x': torch.ones(1)}, 1, strict=True)[0]
    assert 'No key of' in loading(tmp_path, {'x': torch.ones(1)}, 1)[0]
    assert 'does not exist' in loading(tmp_path, weights, 1, load_from=tmp_path / 'typo.pth')[0]


def test_own_checkpoints_outrank_the_loader(tmp_path, weights):
    torch.save(weights, tmp_path / 'pretrained.pth')
    job = Job(tmp_path, ema=True, load_from=str(tmp_path / 'pretrained.pth'),
              hooks=[dict(type='CheckpointLoader'), dict(type='AutoResumeHook')])
    job.uninterrupted()
    job.launch(at={17: 'SIGTERM'}, expect=75)
    (tmp_path / 'pretrained.pth').unlink()
    job.launch()
    job.assert_same_as_uninterrupted()
