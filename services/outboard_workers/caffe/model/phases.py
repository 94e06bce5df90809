"""Which layers a net has in a phase, level and stage."""

from outboard.caffe.v1.schema_pb2 import LayerParameter, NetState, NetStateRule


def is_selected(layer: LayerParameter, state: NetState) -> bool:
    if layer.include and layer.exclude:
        return True  # So that it is reported in every state.
    if layer.include:
        return any(_meets(state, rule) for rule in layer.include)
    return not any(_meets(state, rule) for rule in layer.exclude)


def _meets(state: NetState, rule: NetStateRule) -> bool:
    stages = set(state.stage)
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and stages.issuperset(rule.stage)
        and stages.isdisjoint(rule.not_stage)
    )
