from ...diagnosis.probe import StepProbe


class LegacyProbe(StepProbe):
    pass
