"""The qnn operators as ONNX defines them: scales apply in float32, and halves round to even."""

from tvm import relay

from tvm_ext.ir.graph import constant
from tvm_ext.quantized.integers import saturated
from tvm_ext.quantized.site import Rule, Site


def _rounded(steps: relay.Expr, zero_point: relay.Expr, dtype: str) -> relay.Expr:
    """Relay's `round` takes halves away from zero; an odd result of that steps back."""
    half, two = constant(0.5, "float32"), constant(2, "float32")
    away = relay.round(steps)
    is_half = relay.equal(relay.abs(away - steps), half)
    even = relay.where(is_half, relay.round(steps * half) * two, away)
    return saturated(even + relay.cast(zero_point, "float32"), dtype)


def _quantize(site: Site) -> relay.Expr:
    return _rounded(site.operand(0) / site.along_axis(1), site.along_axis(2), site.dtype)


def _requantize(site: Site) -> relay.Expr:
    sums = relay.cast(relay.cast(site.operand(0), "int32") - site.along_axis(2), "float32")
    return _rounded(sums * (site.along_axis(1) / site.operand(3)), site.operand(4), site.dtype)


RULES: dict[str, Rule] = {"qnn.quantize": _quantize, "qnn.requantize": _requantize}
