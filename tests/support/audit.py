"""`dqc inspect --against`, for tests."""

from dqc.checkpoint.location import HubOptions
from dqc.tools.audit.run import audit


def audited(file, base, lora=None, **options):
    return audit(str(file), str(base), HubOptions(**options), lora)


def findings(result):
    return {layer.name: layer.finding for layer in result.layers if layer.is_faulty}


def assert_sound(result, least=0.7, most=1.3):
    """No alarm, and not because too much is expected."""
    assert findings(result) == {}
    assert result.passed
    coarse = [layer for layer in result.layers if layer.expected > 0.004]
    assert coarse
    assert least < sum(layer.error for layer in coarse) / sum(layer.expected for layer in coarse) < most
