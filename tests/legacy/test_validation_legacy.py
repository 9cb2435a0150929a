"""What SafeValidationHook makes of a project's own EvalHook."""
import pytest
from mmcv.runner import EvalHook, Hook
from mmdet.core.evaluation import eval_hooks

from harness.validating import RESUME, SAFE, logged_scores, validating, without_the_hook
from mm_trainhooks.stacks.legacy.evaluation_code import own_use_of_scores


class SavesWithoutATest(EvalHook):
    def _do_evaluate(self, runner):
        runner.log_buffer.output['eval_iter_num'] = 1
        key_score = self.evaluate(runner, [])
        if self.save_best:
            self._save_ckpt(runner, key_score)


class StopsEarly(EvalHook):
    def _do_evaluate(self, runner):
        key_score = self.evaluate(runner, [])
        runner.should_stop = key_score < 0.1


class ReadsTheBuffer(EvalHook):
    def _do_evaluate(self, runner):
        super()._do_evaluate(runner)
        self.history.append(runner.log_buffer.output['mAP'])


class EvaluatesTwice(EvalHook):
    def _do_evaluate(self, runner):
        for results in ([], []):
            self.evaluate(runner, results)


class SavesByItself(EvalHook):
    def _save_ckpt(self, runner, key_score):
        pass


@pytest.mark.parametrize('kind, can_wait', [
    *((kind, True) for kind in (EvalHook, eval_hooks.EvalHook, eval_hooks.DistEvalHook,
                                SavesWithoutATest)),
    *((kind, False) for kind in (StopsEarly, ReadsTheBuffer, EvaluatesTwice, SavesByItself))])
def test_scores_come_late_only_to_a_hook_that_just_logs_and_saves(kind, can_wait):
    assert (own_use_of_scores(object.__new__(kind)) is None) == can_wait


class Reweights(Hook):
    def before_train_epoch(self, runner):
        runner.model.class_weights = getattr(self.validation_set, 'recalls', None)


def test_training_waits_for_a_hook_that_holds_the_validation_set(tmp_path):
    def add_hook(runner):
        hook = Reweights()
        hook.validation_set = next(each for each in runner.hooks
                                   if isinstance(each, EvalHook)).dataloader.dataset
        runner.register_hook(hook)

    log = validating(tmp_path, None, [SAFE], epochs=1).launch(at={1: add_hook}).log
    assert 'because Reweights may read the attributes of a metric' in log


@pytest.mark.parametrize('background, ranks', [(True, 1), (False, 2)])
def test_an_evaluation_may_come_before_the_timer_and_fall_on_a_log_line(tmp_path, background,
                                                                        ranks):
    """StreamPETR's hook has this priority. Stock then ends with KeyError: 'data_time'."""
    job = validating(tmp_path, None, [RESUME, {**SAFE, 'background': background}], loop='iter',
                     ranks=ranks)
    early = dict(evaluation_priority='NORMAL')
    job.launch(config=early, at={('val', 24, 1): 'SIGTERM'}, expect=75)
    job.launch(config=early)
    stock = without_the_hook(job)  # with the priority that works on stock
    assert job.result == stock.result
    assert logged_scores(job) == logged_scores(stock) != []
