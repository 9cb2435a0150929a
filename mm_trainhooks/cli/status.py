"""Show how far a run is, and whether it is still alive."""
from __future__ import annotations

import argparse
import json
import time
from pathlib import Path
from typing import Any

from ..base.arguments import describe_duration
from ..recovery import ledger
from .work_dir import read_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', type=Path)
    parser.add_argument('--json', action='store_true', help='print every field, for scripts')


def _rows(fields: dict[str, Any]) -> dict[str, Any]:
    progress = f'iteration {fields["iter"]}'
    if fields.get('max_iters'):
        progress += f' of {fields["max_iters"]} ({fields["iter"] / fields["max_iters"]:.0%})'
    if fields.get('max_epochs'):
        progress += f', {fields["epoch"]} of {fields["max_epochs"]} epochs done'
    running, left = fields['state'] == 'running', fields['seconds_left']
    return {
        'state': fields['state'] + (f' ({fields["reason"]})' if fields.get('reason') else '')
        + (', and requeued' if fields.get('requeued') else ''),
        'progress': progress,
        'time left': left and f'{describe_duration(left)} of training',
        'suspends in': running and fields.get('deadline')
        and describe_duration(max(fields['deadline'] - time.time(), 0)),
        'checkpoint': fields.get('checkpoint') or 'none yet',
        'last save': fields.get('save_error'),
        'launches': fields.get('launches'),
        'process': running and f'{fields.get("pid")} on {fields.get("host")}',
    }


def run(args: argparse.Namespace) -> int:
    fields = read_status(args.work_dir)
    rate = fields.get('seconds_per_iter')
    fields['seconds_left'] = rate and rate * max(fields.get('max_iters', 0) - fields['iter'], 0)
    try:
        incidents = ledger.read(args.work_dir)
    except (ledger.LedgerError, OSError) as error:
        incidents, fields['incidents_error'] = [], str(error)
    if args.json:
        print(json.dumps({**fields, 'incidents': [each.stored() for each in incidents]}, indent=2))
    else:
        rows = _rows(fields)
        rows['incidents'] = fields.get('incidents_error') or ledger.summary(incidents)
        rows['the latest'] = incidents and str(incidents[-1])
        for label, value in rows.items():
            if value:
                print(f'{label + ":":<13}{value}')
    return 0
