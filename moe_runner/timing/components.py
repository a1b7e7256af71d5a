"""The components of a cube core's time, and the parts of a whole step."""

from enum import StrEnum


class TimeComponent(StrEnum):
    """They sum to the layer time. The values are the keys of a summary's `breakdown`."""

    COMPUTE = "compute"
    PADDING = "padding"
    MEMORY = "memory"
    VECTOR = "vector"
    LAST_WAVE = "last_wave"
    WAITING = "waiting"
    COMMUNICATION = "communication"
    LAUNCH = "launch"

    @property
    def column(self) -> str:
        """Name of the table column of this component, in microseconds."""
        return f"{self}_us"

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    TimeComponent.COMPUTE: "useful compute",
    TimeComponent.PADDING: "padding",
    TimeComponent.MEMORY: "waiting on memory",
    TimeComponent.VECTOR: "vector work",
    TimeComponent.LAST_WAVE: "idle in the last wave",
    TimeComponent.WAITING: "waiting for the slowest device",
    TimeComponent.COMMUNICATION: "communication",
    TimeComponent.LAUNCH: "launch cost",
}

COMPONENT_COLUMNS = tuple(component.column for component in TimeComponent)

WORK_ITEM_COMPONENTS: tuple[TimeComponent, ...] = tuple(
    component
    for component in TimeComponent
    if component not in (TimeComponent.WAITING, TimeComponent.COMMUNICATION)
)
"""The components of one work item's time. The other two depend on all devices of the group."""


class StepPart(StrEnum):
    """They sum to the whole step. The values are the keys of a summary's `step_parts`."""

    MOE = "moe"
    ATTENTION = "attention"
    ROUTER = "router"
    DENSE = "dense"
    COLLECTIVES = "collectives"
    HEAD = "head"
    DRAFT = "draft"
    WAITING = "waiting"
    OVERHEAD = "overhead"
    MOVE = "move"
    CALIBRATION = "calibration"

    @property
    def description(self) -> str:
        return _STEP_PART_DESCRIPTIONS[self]


_STEP_PART_DESCRIPTIONS = {
    StepPart.MOE: "MoE layers",
    StepPart.ATTENTION: "attention",
    StepPart.ROUTER: "routers",
    StepPart.DENSE: "dense layers",
    StepPart.COLLECTIVES: "TP collectives",
    StepPart.HEAD: "LM head",
    StepPart.DRAFT: "draft passes",
    StepPart.WAITING: "uneven requests",
    StepPart.OVERHEAD: "server overhead",
    StepPart.MOVE: "moving experts",
    StepPart.CALIBRATION: "calibration",
}
