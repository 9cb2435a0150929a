"""The GPU benchmark, shrunk, runs through on the simulation. Its figures mean nothing there."""
import pytest


@pytest.mark.slow
@pytest.mark.simulated
def test_it_prints_its_three_tables(capfd):
    from benchmarks import gpu
    from harness import simulated_gpu

    simulated_gpu.add_to_mmengine('gpu')
    vars(gpu).update(DEVICE='gpu', WIDTH=1, BATCH=2, SIDE=32, WORKERS=1, STEPS=1, TURNS=2)
    gpu.main()
    output = capfd.readouterr().out
    assert output.count('| stock |') == 3
    for contender in ('IterationTimer', 'GradChecker', 'PrefetchHook', 'ours'):
        assert f'{contender} | ' in output
