from fedquantile import Column
from fedquantile.tables.design import ABSENT, UNSEEN, Design

ARM, SEX = Column("arm", "categorical", ("a", "b", "c")), Column("sex", "categorical", ("f", "m"))
AGE = Column("age")


def test_terms_match_by_name_type_and_level():
    theirs = Design([Column("SEX"), Column("Age"), Column("arm", "categorical", ("a", "C"))], True)
    assert Design([ARM, SEX, AGE]).positions_in(theirs).tolist() == [
        *(UNSEEN, UNSEEN, 2),
        *(ABSENT, ABSENT),
        1,
    ]
