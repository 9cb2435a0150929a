"""NVIDIA ADLR's AutoResume SDK, which the cluster provides under $SUBMIT_SCRIPTS."""
from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from .clusters import Cluster, RequeueError


class Adlr(Cluster):
    name = 'ADLR AutoResume'

    def __init__(self, sdk: Any) -> None:
        self._sdk = sdk
        sdk.init()
        # The work dir decides what loads; the SDK merely expects to be asked.
        if sdk.get_resume_details():
            self.name += ' (a resumed job)'

    @classmethod
    def detect(cls) -> Adlr | None:
        scripts = os.environ.get('SUBMIT_SCRIPTS')
        if scripts and scripts not in sys.path:
            sys.path.append(scripts)
        try:
            module = importlib.import_module('userlib.auto_resume')
        except ModuleNotFoundError as error:
            if error.name not in ('userlib', 'userlib.auto_resume'):
                raise  # the SDK is there, and broken
            return None
        return cls(module.AutoResume)

    def wants_stop(self) -> bool:
        return bool(self._sdk.termination_requested())

    def requeue(self, checkpoint: str | None) -> None:
        try:
            self._sdk.request_resume(user_dict={'checkpoint': checkpoint or ''})
        except Exception as error:
            raise RequeueError(f'request_resume raised {error!r}') from error
