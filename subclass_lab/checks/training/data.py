"""Samples on their way into a batch."""

from subclass_lab.oracle.combining import expect_neither_is_taken_for_both
from subclass_lab.oracle.programs import Twins
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.checks import check

_COLLATING = "torch.utils.data.default_collate([x, y])"


@check(level="optional")
def batching_keeps_values(subject: Subject) -> None:
    """A DataLoader's batch holds the values of its samples.

    Why: the samples are stacked, and each may have a scale of its own.
    Fix: decode each sample with its own state before you join them.
    """
    Twins(subject).expect(
        [
            _COLLATING,
            "torch.utils.data.default_collate([dict(a=x), dict(a=y * 4)])['a']",
            "nn.utils.rnn.pad_sequence([x, y[1:]])",
        ]
    )


@check(level="optional")
def batching_mixes_no_quantities(subject: Subject) -> None:
    """A batch of samples that differ in a number, such as a rate, does not just take the first's.

    Why: a sample of 8 kHz that is batched with one of 16 kHz then passes for 16 kHz.
    Fix: raise if the samples disagree, or keep an entry for each, or drop the attribute.
    """
    expect_neither_is_taken_for_both(subject, [_COLLATING], (int, float))
