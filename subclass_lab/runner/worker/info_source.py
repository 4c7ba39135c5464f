"""``init``: a subject as source code, with all that the lab inferred spelled out."""

from subclass_lab.info import SubclassInfo
from subclass_lab.subject import inference, targets
from subclass_lab.subject.building import Given, info_template
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.roles import roles_of
from subclass_lab.subject.specimen import Specimen
from subclass_lab.vocabulary.address import Address, root_of
from subclass_lab.vocabulary.profiles import InfoSource

_OF_A_MODEL = """\
# A model brings its own modules and its quantizer, but only the shapes that it has.
# To run every cell, write SubclassInfo("name", convert=lambda model: ...) in its place.
"""


def describe(address: Address, given: Given, subject: Subject | None, name: str) -> InfoSource:
    _, statement, expression = targets.import_code(address, picks_the_specimen=False)
    root = root_of(address.module)
    imports = statement.splitlines()
    if isinstance(given, Specimen) and given.is_a_weight:
        expression = _OF_A_MODEL + expression
    if isinstance(given, SubclassInfo | Specimen):
        return InfoSource(name, imports, root, expression, subject is not None)
    if subject is None:
        return InfoSource(name, imports, root, info_template(given, expression), False)
    fields = [repr(name), *_fields(subject, given, expression)]
    info = "SubclassInfo(\n" + "".join(f"    {_with_comma(field)}\n" for field in fields) + ")"
    return InfoSource(name, imports, root, info, True)


def _with_comma(field: str) -> str:
    return field if field.startswith("#") else f"{field},"


def _fields(subject: Subject, given: Given, expression: str) -> list[str]:
    recipe = subject.recipe
    factory = expression
    if isinstance(given, type):
        call = subject.factory_label.removeprefix(given.__name__)
        is_method = call != inference.ZEROS_THEN_COPY
        by_name = factory + call.removesuffix("(dense)")
        factory = by_name if is_method else f"lambda dense: {factory}{call}"
    fields = [f"{'convert' if subject.info.convert else 'from_dense'}={factory}"]
    if (reader := subject.reader_name).startswith("."):
        fields.append(f"to_dense=lambda x: x{reader}")
    else:
        fields.append(f"# to_dense=...,  without it, the lab reads with {reader}")
    fields.append(f"closed_under_ops={subject.info.closed_under_ops}")
    fields.append(f"autograd={subject.autograd!r}")
    fields.append(f"role={list(roles_of(subject))!r}")
    if subject.info.convert:
        fields.append("# quantization_config=lambda: ...,  for transformers and peft")
        fields.append("# save=..., load=...,  its library's way through a safetensors file")
    # Listing these would skip every cell that needs another input.
    is_usual = (recipe.shape, recipe.dtype) == (inference.SHAPES[0], inference.DTYPES[0])
    about = "if it accepts only some" if is_usual else "the first that it accepted"
    fields.append(f"# shapes=[{recipe.shape}], dtypes=[{recipe.dtype}],  {about}")
    fields.append("# use=lambda x: ...,  its own operation, such as F.linear(inputs, x)")
    return fields
