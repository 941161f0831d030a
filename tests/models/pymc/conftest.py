import pytest


@pytest.fixture(autouse=True)
def pytensor_without_compilers():
    from tests.models.pymc.support import without_compilers

    with without_compilers():
        yield
