"""What a class is for: as its info says, or as far as its instances tell."""

from torch import Tensor, nn

from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import trait
from subclass_lab.vocabulary.roles import DATA, FROZEN, ROLES, TRAINED, WEIGHTS, Standing

_OWN_ROUTES = ("convert", "save", "quantization_config")


@trait
def roles_of(subject: Subject) -> tuple[str, ...]:
    if subject.info.role:
        return tuple(subject.info.role)
    if subject.info.convert:
        return (TRAINED,) if subject.trains else (FROZEN,)
    if subject.autograd == "frozen":
        return (FROZEN,)
    if subject.cls is not Tensor and issubclass(subject.cls, nn.Parameter):
        return WEIGHTS if subject.trains else (FROZEN,)
    is_of_floats = subject.dtype.is_floating_point or subject.dtype.is_complex
    if subject.is_ragged or not (is_of_floats and subject.can_be_a_parameter):
        return (DATA,)
    return ROLES if subject.trains else (FROZEN, DATA)


def has_own_modules(subject: Subject) -> bool:
    return bool(subject.info.convert or subject.new_layer)


def standing_of(subject: Subject) -> Standing:
    brings = {name for name in _OWN_ROUTES if getattr(subject.info, name)}
    if has_own_modules(subject):
        brings.add("convert")
    return Standing(roles_of(subject), frozenset(brings))
