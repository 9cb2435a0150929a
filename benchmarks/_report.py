"""Medians with their spread, as Markdown."""
import statistics


def summary(values, scale=1e3, unit='ms'):
    """The median, then the first and third quartiles."""
    low, middle, high = statistics.quantiles(values, n=4, method='inclusive')
    return f'{_short(middle * scale)} {unit} ({_short(low * scale)} to {_short(high * scale)})'


def _short(number):
    return f'{number:,.0f}' if abs(number) >= 100 else f'{number:.3g}'


def ratio(ours, theirs):
    return statistics.median(ours) / statistics.median(theirs)


def table(header, rows):
    for row in (header, ['---'] * len(header), *rows):
        print(f'| {" | ".join(map(str, row))} |')
    print(flush=True)


def goal(what, value, at_most=None, at_least=None):
    met = value <= at_most if at_least is None else value >= at_least
    bound = f'at most {at_most}' if at_least is None else f'at least {at_least}'
    print(f'{what}: {value:.3g} (goal: {bound}; {"met" if met else "MISSED"})', flush=True)
