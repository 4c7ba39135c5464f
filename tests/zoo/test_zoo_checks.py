from subclass_lab import parametrize_with_checks
from subclass_lab.zoo import subclass_db


@parametrize_with_checks(subclass_db)
def test_zoo(case):
    assert case.run().status == "pass"  # not even a warning
