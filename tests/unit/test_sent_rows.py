"""Which rows of the JSON log a tracker lacks."""
import json

import pytest

from mm_trainhooks.logs import json_log
from mm_trainhooks.logs.sent_rows import SentRow, placed_by, read_tail, split
from mm_trainhooks.validation.records import Validation


def translate(row, last_iteration):
    return SentRow(row.get('iter', last_iteration), None, row, 'iter' in row) if row else None


@pytest.mark.parametrize('stretch', [7, 1 << 18])
def test_only_the_end_of_the_log_is_read(tmp_path, monkeypatch, stretch):
    monkeypatch.setattr(json_log, '_STRETCH_BYTES', stretch)
    text = '\n'.join(map(json.dumps, [{}, {'iter': 4}, {'iter': 8}, {'mAP': 1}, {'iter': 12}]))
    path = tmp_path / 'log.json'
    path.write_text(f'{text}\n{{"torn\n{{"iter": 16}}\n')
    rows = read_tail(path, len(text) + 7, translate, lambda row: row.iteration <= 8)
    assert [(row.iteration, row.is_training) for row in rows] == [(8, True), (8, False), (12, True)]
    assert len(read_tail(path, len(text), translate, lambda row: False)) == 4


def test_a_late_score_that_equals_the_last_hides_no_training_row():
    rows = [SentRow(8, 8, {'loss': 1}, True), SentRow(12, 12, {'loss': 1}, True),
            SentRow(4, 4, {'mAP': 0}, False), SentRow(16, 16, {'loss': 1}, True)]
    assert split(rows, lambda row: row.iteration <= 8)[1] == [rows[1], rows[3]]


def test_a_score_without_an_iteration_gets_that_of_its_validation():
    validations = [Validation(at, None, scores=scores) for at, scores in (
        (10, {'mAP': 0}), (20, {'mAP': 0}), (30, {'mAP': 1 / 3}), (40, {}))]
    placed = placed_by(validations, lambda row, last: SentRow(last, None, row, False, True))
    assert [placed({'mAP': score}, last).iteration
            for score, last in ((0, 12), (0, 24), (0.33333, 40), (0.5, 44))] == [10, 20, 30, 44]


def test_a_stretch_that_ends_in_a_late_score_is_not_taken_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(json_log, '_STRETCH_BYTES', 20)
    moments = [[1, 0], [2, 0], [9, 0], [2, 1]]
    path = tmp_path / 'log.json'
    path.write_text(''.join(f'{json.dumps({"at": moment})}\n' for moment in moments))
    rows = json_log.json_rows(lambda row: tuple(row['at']), path, (5, 0))
    assert [list(moment) for moment, _ in rows] == moments
