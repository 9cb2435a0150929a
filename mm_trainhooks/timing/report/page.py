"""The report as one HTML page, with no script and nothing to fetch."""
from __future__ import annotations

import re
import time
from html import escape
from typing import Mapping

from ...base import units
from ...base.arguments import describe_duration
from .. import parts, phases, wait_table
from ..series import Point
from . import charts, summary, training
from .charts import Axis, Mark, Slice, section
from .history import History
from .training import Training
from .verdict import findings

_ROWS = 10
_LINES = 6
_MOST_RANKS = 64
_STEP_COLORS = dict(zip(phases.STEP, (
    '#e8833a', '#edc948', '#3b76c4', '#76b7b2', '#86b4e8', '#d1495b', '#59a14f', '#b07aa1',
    '#a0a6b0')))
_WALL_COLORS = dict(zip(phases.WALL, (
    '#3b76c4', '#76b7b2', '#59a14f', '#edc948', '#b07aa1', '#9c755f', '#a8500f', '#e8833a',
    '#f2ae7b', '#f7d3b6', '#d1495b', '#a0a6b0')))
_MEMORY = {'memory_trainer': ('trainer', '#3b76c4'), 'memory_workers': ('workers', '#e8833a'),
           'memory_device': ('GPU', '#59a14f')}
_MARK_KEYS = {'stop': 'stops and resumes', 'incident': 'incidents', 'finding': 'findings'}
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
.incident{fill:#d1495b;opacity:.35}.finding{stroke:#b04fc4;stroke-width:2.5;stroke-dasharray:2 3}
.legend{display:inline-block;margin-right:14px;overflow-wrap:anywhere}
.marks b{display:inline-block;height:14px;margin:0 6px 0 4px;vertical-align:-2px}
b.stop{border-left:2px dashed var(--ink)}b.finding{border-left:3px dotted #b04fc4}
b.incident{width:10px;background:#d1495b}
header .marks{font-size:13px;color:var(--dim);margin-top:12px}
.rows th,.rows td,.waits td{vertical-align:top;text-align:left;overflow-wrap:anywhere}
.rows th,.waits td:first-child{white-space:nowrap;padding-right:14px;width:1%}
.waits td:first-child{text-align:right}.waits td{padding:0 0 8px}
.scores td:first-child,h2 small{overflow-wrap:anywhere}summary{color:var(--dim);cursor:pointer}
@media(max-width:520px){body{padding:10px}header,section{padding:12px}h1{font-size:21px}
dl{gap:8px 22px}text{font-size:14px}.parts{font-size:12px}
.parts td:nth-child(2),.parts th:nth-child(2){display:none}}
polyline{fill:none;stroke:#3b76c4;stroke-width:1.5;stroke-linecap:round;stroke-linejoin:round}
'''


def _advice(text: str) -> str:
    return '<p>' + re.sub('`([^`]+)`', r'<code>\1</code>', escape(text)) + '</p>'


def _step_slices(means: Mapping[str, float]) -> list[Slice]:
    return [Slice(_STEP_COLORS[phase], phases.STEP[phase], seconds, units.interval(seconds))
            for phase, seconds in means.items()]


def _header(history: History, run: Training, axis: Axis) -> str:
    found = [(each.headline, each.advice) for each in findings(history)]
    launch, about, facts = history.launch, history.name, dict(run.facts)
    if launch:
        about += (f' · iteration {history.launches[-1]["last_iter"]:,} of {launch["max_iters"]:,}'
                  f' · {launch["world_size"]} × {launch["device"]}')
        facts.update(summary.facts(history))
    else:
        found.insert(0, (run.headline, summary.not_timed(history)))
    (verdict, advice), *others = found
    kinds = {mark.kind for mark in axis.marks}
    keys = ''.join(f'<span class="legend"><b class="{kind}"></b>{label}</span> '
                   for kind, label in _MARK_KEYS.items() if kind in kinds)
    return (f'<header><small>{escape(about)}</small><h1>{escape(verdict)}</h1>{_advice(advice)}'
            + ''.join(f'<h2>{escape(headline)}</h2>{_advice(text)}' for headline, text in others)
            + '<dl>' + ''.join(f'<div><dt>{escape(label)}</dt><dd>{escape(value)}</dd></div>'
                               for label, value in facts.items()) + '</dl>'
            + (keys and f'<p class="marks">The plots go by iteration, and mark: {keys}</p>')
            + '</header>')


def _endings(history: History) -> list[str]:
    """A launch that another followed is not running, whatever it last wrote."""
    return ['killed' if launch['state'] == 'running' and launch is not history.launches[-1]
            else launch['state'] for launch in history.launches]


def _axis(history: History, run: Training) -> Axis:
    stops = [Mark('stop', launch['last_iter'], launch['last_iter'],
                  f'{ending} at iteration {launch["last_iter"]:,}')
             for launch, ending in zip(history.launches, _endings(history))
             if ending not in ('running', 'finished')]
    # Where a launch stopped and the next one resumed, one line is enough.
    marks = {mark[:3]: mark for mark in (*run.marks, *stops) if mark.kind == 'stop'}
    ends = [point[key] for point in (*history.points, *run.points) for key in ('first', 'last')]
    ends += [*run.scores, *(mark.first for mark in run.marks if mark.kind != 'incident')]
    first, last = min(ends, default=0), max(ends, default=1)
    return Axis(0 if first < last / 2 else max(first - 1, 0), max(last, 1),
                [*marks.values(), *(mark for mark in run.marks if mark.kind != 'stop')])


def _over_time(history: History, axis: Axis) -> list[str]:
    points = history.points
    if not points:
        return []
    note = 'on rank 0' * (len(history.ranks) > 1)
    return [section('Phases', note, charts.layers('Phases', points, _STEP_COLORS, axis)),
            section('Memory', note, _memory(points, axis))]


def _memory(points: list[Point], axis: Axis) -> str:
    shown = {name: look for name, look in _MEMORY.items()
             if any(name in point['sums'] for point in points)}
    if not shown:
        return ''
    return (charts.sizes('Memory', points, {name: look[1] for name, look in shown.items()}, axis)
            + charts.legend(dict(shown.values())))


def _waits(history: History) -> str:
    if not history.waits:
        return ''
    rows = ''.join(
        f'<tr><td>{line["count"]:,}</td><td><code>{escape(line["source"])}</code><br><small '
        f'title="{escape(wait_table.calls(line))}">{escape(wait_table.place(line))}, in '
        f'{escape(line["function"])}</small></td></tr>' for line in history.waits['lines'][:_LINES])
    return section(wait_table.TITLE, wait_table.note(history.waits) + history.profile_note,
                   f'<table class="waits">{rows}</table>')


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
    return section('Parts of the model', f'in a profiled step{history.profile_note}', rows and (
        '<table class="parts"><tr><th></th><th></th><th>forward</th><th>backward</th>'
        f'<th>memory</th></tr>{rows}</table>'))


def _costs(title: str, note: str, costs: list[tuple[str, float]], color: str) -> str:
    return section(title, note, charts.bars(
        (name, [Slice(color, name, seconds, units.interval(seconds))])
        for name, seconds in costs[:_ROWS]) if costs else '')


def _ranks(history: History) -> str:
    if len(history.ranks) < 2:
        return ''
    shown = summary.slowest_ranks(history, _MOST_RANKS)
    note = 'a step' if len(shown) == len(history.ranks) else f'the slowest {len(shown)}'
    return section('Ranks', note, '<div class="ranks">' + charts.bars(
        (f'{rank} on {history.ranks[rank]["host"]}', _step_slices(history.rank_means[rank]))
        for rank in shown) + '</div>')


def _launches(history: History) -> str:
    rows = ''.join(
        f'<tr><td>{time.strftime("%Y-%m-%d %H:%M", time.gmtime(launch["started"]))}</td>'
        f'<td>{launch["first_iter"]:,} to {launch["last_iter"]:,}</td>'
        f'<td>{describe_duration(sum(launch["wall"].values()))}</td><td>{escape(ending)}</td></tr>'
        for launch, ending in list(zip(history.launches, _endings(history)))[-_ROWS:])
    note = f'the last {_ROWS} of {len(history.launches)}' if len(history.launches) > _ROWS else ''
    return section('Launches', note, rows and (
        '<table><tr><th>started (UTC)</th><th>iterations</th><th>lasted</th><th>state</th></tr>'
        f'{rows}</table>'))


def render(history: History, run: Training) -> str:
    axis = _axis(history, run)
    wall = [Slice(_WALL_COLORS[kind], label, seconds, text) for (kind, seconds), (label, text, _)
            in zip(history.wall.items(), summary.wall_rows(history.wall))]
    sections = [
        training.rows(run),
        *training.curves(run, history.points, axis),
        section('A step', 'in the last launch',
                charts.breakdown(_step_slices(history.means)) if history.means else ''),
        _parts(history),
        _waits(history),
        *_over_time(history, axis),
        _costs('Slowest transforms', f'a sample{history.profile_note}', history.transforms,
               _STEP_COLORS['data']),
        _costs('Slowest operators', f'own {"GPU" if history.profile.get("on_device") else "CPU"} '
               f'time in a profiled step{history.profile_note}', history.operators,
               _STEP_COLORS['forward']),
        _ranks(history),
        section('Wall time', 'over all launches', charts.breakdown(wall) if wall else ''),
        _launches(history)]
    return ('<!doctype html><html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width,initial-scale=1">'
            '<meta http-equiv="Content-Security-Policy" '
            '''content="default-src 'none'; style-src 'unsafe-inline'">'''
            f'<title>{escape(history.name)}: report</title><style>{_STYLE}</style>'
            f'{_header(history, run, axis)}<main>{"".join(sections)}</main></html>\n')
