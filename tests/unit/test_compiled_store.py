"""Code that several processes compiled gives the right results in one. Needs numba."""
import importlib
import multiprocessing
import sys

import pytest

store = pytest.importorskip('mm_trainhooks.data.compiled.store', reason='needs numba')
FORK = multiprocessing.get_context('fork')
PROJECT = '''
import numba

def make(factor):
    @numba.njit
    def scale(x): return factor * x
    return scale

double, triple = make(2), make(3)

@numba.njit
def even(n): return True if n == 0 else odd(n - 1)

@numba.njit
def odd(n): return False if n == 0 else even(n - 1)

@numba.njit
def factorial(n): return 1 if n < 2 else n * factorial(n - 1)

@numba.njit
def both(x): return double(x) + triple(x)

OFFSET = 1

@numba.njit
def shift(x): return x + OFFSET

@numba.njit
def outer(x): return shift(x)
'''


@pytest.fixture
def launch(tmp_path):
    """Evaluates an expression in the project's module, in a new process with the cache."""
    def evaluate(expression, before, results):
        sys.path.insert(0, str(tmp_path))
        importlib.import_module('numba').config.DISABLE_JIT = False
        names = vars(importlib.import_module('compiled_project'))
        exec(before, names)
        store.turn_on(tmp_path / 'cache')
        results.put(eval(expression, names))

    def run(expression, before=''):
        results = FORK.SimpleQueue()
        child = FORK.Process(target=evaluate, args=(expression, before, results))
        child.start()
        child.join()
        assert child.exitcode == 0
        return results.get()

    (tmp_path / 'compiled_project.py').write_text(PROJECT)
    return run


def test_closures_of_one_factory_stay_apart(launch):
    assert (launch('double(10)'), launch('triple(10)')) == (20, 30)
    assert launch('double(10), triple(10), both(10), len(triple.stats.cache_hits)') == (
        20, 30, 50, 1)
    assert launch('make(4)(10), both(10), len(both.stats.cache_hits)') == (40, 50, 1)


def test_recursive_functions_are_compiled_in_each_launch(launch, tmp_path):
    assert launch('even(10), factorial(5)') == (True, 120)
    assert launch('odd(7), even(7), factorial(4)') == (True, False, 24)
    assert not list(tmp_path.glob('cache/*'))


def test_code_that_is_older_than_its_constant_is_neither_kept_nor_replaced(launch):
    late = 'shift(0), globals().update(OFFSET=2), outer(0)'
    assert launch(late) == (1, None, 1)
    assert launch('outer(0)', before='shift(0); OFFSET = 2') == 1
    assert launch('outer(0)', before='OFFSET = 2') == 2
    assert launch(late) == (1, None, 1)
