from ...diagnosis.probe import StepProbe


class EngineProbe(StepProbe):
    pass
