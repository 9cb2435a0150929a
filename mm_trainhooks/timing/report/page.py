"""The report as one HTML page, with no script and nothing to fetch."""
from __future__ import annotations

import re
import time
from html import escape
from typing import Mapping, Sequence

from ...base import units
from ...base.arguments import describe_duration
from .. import parts, phases
from ..series import Point
from . import charts, summary
from .charts import Slice, Stop
from .history import History
from .verdict import Finding, findings

_ROWS = 10
_MOST_RANKS = 64
_STEP_COLORS = dict(zip(phases.STEP, (
    '#e8833a', '#edc948', '#3b76c4', '#76b7b2', '#86b4e8', '#d1495b', '#59a14f', '#b07aa1',
    '#a0a6b0')))
_WALL_COLORS = dict(zip(phases.WALL, (
    '#3b76c4', '#76b7b2', '#59a14f', '#edc948', '#b07aa1', '#9c755f', '#e8833a', '#d1495b',
    '#a0a6b0')))
_MEMORY = {'memory_trainer': ('trainer', '#3b76c4'), 'memory_workers': ('workers', '#e8833a'),
           'memory_device': ('GPU', '#59a14f')}
_STYLE = '''
:root{color-scheme:light dark;--page:#f4f5f7;--card:#fff;--ink:#1c2330;--dim:#626b7a;--rule:#e2e5ea}
@media(prefers-color-scheme:dark){
:root{--page:#14171c;--card:#1e232b;--ink:#e6e9ee;--dim:#9aa3b2;--rule:#333a45}}
body{margin:0 auto;padding:24px;max-width:1120px;background:var(--page);color:var(--ink);
font:14px/1.5 system-ui,sans-serif}
header,section{background:var(--card);border-radius:8px;padding:16px 20px;min-width:0}
header{margin-bottom:14px;overflow-wrap:anywhere}
main{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(420px,100%),1fr));gap:14px}
h1{font-size:26px;line-height:1.25;margin:4px 0}h2{font-size:15px;margin:0 0 10px}
header h2{margin:14px 0 0}header p{font-size:16px;margin:4px 0}
small,dt{color:var(--dim);font-size:13px;font-weight:400}
code{background:var(--page);padding:1px 5px;border-radius:4px;font-size:.92em}
dl{display:flex;flex-wrap:wrap;gap:8px 40px;margin:14px 0 0}dd{margin:0;font-size:20px}
table{width:100%;border-collapse:collapse;font-variant-numeric:tabular-nums}
td,th{padding:2px 0}td+td,th+th{text-align:right;padding-left:10px}
th{text-align:left;color:var(--dim);font-weight:400}
.stack{display:flex;height:22px;margin-bottom:10px}.bars .stack{height:13px;margin:0}
.bars{table-layout:fixed}.bars td{white-space:nowrap;overflow:hidden;text-overflow:ellipsis}
.bars td:first-child{width:44%}.bars td:last-child{width:68px}
.ranks td:first-child{width:30%}
.parts td{white-space:nowrap}.parts td:first-child{max-width:0;width:48%;overflow:hidden;
text-overflow:ellipsis}.parts td:nth-child(2){width:20%}.parts .stack{height:13px;margin:0}
.key{display:inline-block;width:10px;height:10px;border-radius:2px;margin-right:8px}
svg{width:100%;display:block}text{fill:var(--dim);font-size:11px}.grid{stroke:var(--rule)}
.stop{stroke:var(--ink);stroke-width:1.5;stroke-dasharray:4 3}circle{fill:#d1495b}
.incident{fill:#d1495b;opacity:.35}
polyline{fill:none;stroke:#3b76c4;stroke-width:1.5;stroke-linecap:round;stroke-linejoin:round}
'''


def _advice(finding: Finding) -> str:
    return '<p>' + re.sub('`([^`]+)`', r'<code>\1</code>', escape(finding.advice)) + '</p>'


def _section(title: str, note: str, body: str) -> str:
    return body and (f'<section><h2>{escape(title)} <small>{escape(note)}</small></h2>{body}'
                     '</section>')


def _step_slices(means: Mapping[str, float]) -> list[Slice]:
    return [Slice(_STEP_COLORS[phase], phases.STEP[phase], seconds, units.interval(seconds))
            for phase, seconds in means.items()]


def _header(history: History) -> str:
    verdict, *others = findings(history)
    launch, about, facts = history.launch, history.name, {}
    if launch:
        about += (f' · iteration {history.launches[-1]["last_iter"]:,} of {launch["max_iters"]:,}'
                  f' · {launch["world_size"]} × {launch["device"]}')
        facts = summary.facts(history)
    return (f'<header><small>{escape(about)}</small><h1>{escape(verdict.headline)}</h1>'
            + _advice(verdict)
            + ''.join(f'<h2>{escape(other.headline)}</h2>{_advice(other)}' for other in others)
            + '<dl>' + ''.join(f'<div><dt>{label}</dt><dd>{value}</dd></div>'
                               for label, value in facts.items()) + '</dl></header>')


def _endings(history: History) -> list[str]:
    """A launch that another followed is not running, whatever it last wrote."""
    return ['killed' if launch['state'] == 'running' and launch is not history.launches[-1]
            else launch['state'] for launch in history.launches]


def _over_time(history: History, incidents: Sequence[tuple[int, int, str]]) -> list[str]:
    points = history.points
    if not points:
        return []
    stops = [Stop(launch['last_iter'], f'{ending} at iteration {launch["last_iter"]:,}')
             for launch, ending in zip(history.launches, _endings(history))
             if ending not in ('running', 'finished')]
    note = 'by iteration' + ', on rank 0' * (len(history.ranks) > 1) + (
        '; dashed lines are stops' if stops else '') + '; red bands are incidents' * bool(incidents)
    stops += [Stop(first, label, last) for first, last, label in incidents]
    return [
        _section('Phases', note, charts.layers('Phases', points, _STEP_COLORS, stops)),
        _section('Memory', note, _memory(points, stops)),
        _section('Loss', note, charts.curve('Loss', points, 'total_loss', stops)),
        _section('Gradient norm', note, charts.curve('Gradient norm', points, 'grad_norm', stops)
                 or '<small>Add <code>GradChecker</code> to record it.</small>')]


def _key(color: str) -> str:
    return f'<b class="key" style="background:{color}"></b>'


def _memory(points: list[Point], stops: list[Stop]) -> str:
    shown = {name: look for name, look in _MEMORY.items()
             if any(name in point['sums'] for point in points)}
    if not shown:
        return ''
    return (charts.sizes('Memory', points, {name: look[1] for name, look in shown.items()}, stops)
            + ' &emsp;'.join(_key(color) + label for label, color in shown.values()))


def _parts(history: History) -> str:
    rows = ''
    for row in history.parts:
        slices = _step_slices({phase: row[phase] for phase in ('forward', 'backward')})
        rows += (f'<tr><td style="padding-left:{14 * row["depth"]:d}px" '
                 f'title="{escape(parts.title(row, "name"))}">{escape(row["label"])} '
                 f'<small>{escape(row["kind"])}</small></td>'
                 f'<td>{charts.stacked_bar(slices, parts.seconds(history.parts[0]) or 1)}</td>'
                 + ''.join(f'<td>{each.text}</td>' for each in slices)
                 + f'<td>{units.size(row["memory"])}</td></tr>')
    return _section('Parts of the model', f'in a profiled step{history.profile_note}', rows and (
        '<table class="parts"><tr><th></th><th></th><th>forward</th><th>backward</th>'
        f'<th>memory</th></tr>{rows}</table>'))


def _costs(title: str, note: str, costs: list[tuple[str, float]], color: str) -> str:
    return _section(title, note, charts.bars(
        (name, [Slice(color, name, seconds, units.interval(seconds))])
        for name, seconds in costs[:_ROWS]) if costs else
        '<small>Run <code>mm-trainhooks profile</code> to find them.</small>')


def _ranks(history: History) -> str:
    if len(history.ranks) < 2:
        return ''
    shown = summary.slowest_ranks(history, _MOST_RANKS)
    note = 'a step' if len(shown) == len(history.ranks) else f'the slowest {len(shown)}'
    return _section('Ranks', note, '<div class="ranks">' + charts.bars(
        (f'{rank} on {history.ranks[rank]["host"]}', _step_slices(history.rank_means[rank]))
        for rank in shown) + '</div>')


def _launches(history: History) -> str:
    rows = ''.join(
        f'<tr><td>{time.strftime("%Y-%m-%d %H:%M", time.gmtime(launch["started"]))}</td>'
        f'<td>{launch["first_iter"]:,} to {launch["last_iter"]:,}</td>'
        f'<td>{describe_duration(sum(launch["wall"].values()))}</td><td>{escape(ending)}</td></tr>'
        for launch, ending in list(zip(history.launches, _endings(history)))[-_ROWS:])
    note = f'the last {_ROWS} of {len(history.launches)}' if len(history.launches) > _ROWS else ''
    return _section('Launches', note, rows and (
        '<table><tr><th>started (UTC)</th><th>iterations</th><th>lasted</th><th>state</th></tr>'
        f'{rows}</table>'))


def render(history: History, incidents: Sequence[tuple[int, int, str]] = ()) -> str:
    """Each incident has its first and last iteration, and a description."""
    wall = [Slice(_WALL_COLORS[kind], label, seconds, text) for (kind, seconds), (label, text, _)
            in zip(history.wall.items(), summary.wall_rows(history.wall))]
    sections = [
        _section('A step', 'in the last launch',
                 charts.breakdown(_step_slices(history.means)) if history.means else ''),
        _parts(history),
        *_over_time(history, incidents),
        _costs('Slowest transforms', f'a sample{history.profile_note}', history.transforms,
               _STEP_COLORS['data']),
        _costs('Slowest operators', f'own {"GPU" if history.profile.get("on_device") else "CPU"} '
               f'time in a profiled step{history.profile_note}', history.operators,
               _STEP_COLORS['forward']),
        _ranks(history),
        _section('Wall time', 'over all launches', charts.breakdown(wall) if wall else ''),
        _launches(history)]
    return ('<!doctype html><html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width,initial-scale=1">'
            '<meta http-equiv="Content-Security-Policy" '
            '''content="default-src 'none'; style-src 'unsafe-inline'">'''
            f'<title>{escape(history.name)}: where the time goes</title><style>{_STYLE}</style>'
            f'{_header(history)}<main>{"".join(sections)}</main></html>\n')
