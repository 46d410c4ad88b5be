"""Grids of families, templates and precisions: `make test` runs some cases of each, and `make test-all` every one."""

import pytest


def grid(names, cases, *, rest, **options):
    """As `parametrize`, for one name or a tuple of them. `rest` may repeat the `cases`, which are not run twice."""
    has_one_name = isinstance(names, str)
    others = [case for case in rest if case not in cases]
    marked = [pytest.param(*([case] if has_one_name else case), marks=pytest.mark.exhaustive) for case in others]
    return pytest.mark.parametrize(names, [*cases, *marked], **options)
